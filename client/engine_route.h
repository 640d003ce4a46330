#pragma once

#include <array>
#include <optional>
#include <vector>

#include "client/memory.h"
#include "client/regions.h"
#include "client/session.h"
#include "client/shared_allocations.h"

namespace expertd::client {

/// Takes a worker's commands to its engine, by doorbell or by gRPC, and makes their buffers visible
/// to the engine. Buffers in the heap, registered buffers and shareable allocations are used in
/// place, and the rest are staged. One thread at a time may use each lane.
class EngineRoute {
 public:
  /// All the arguments must outlive this object.
  EngineRoute(const GroupMemory& memory, Backend& backend, Session& session,
              const RegionMap& registered, expertd_entry entry);

  /// Allocates `staging_bytes` of staging memory now, half for each lane.
  absl::Status Reserve(uint64_t staging_bytes);
  /// Takes a checked command whose buffers are addresses. `first` queues what must precede it, and
  /// is called only if the engine can be given those buffers.
  absl::Status Submit(Command command, const expertd_launch& launch,
                      absl::FunctionRef<absl::Status()> first = absl::OkStatus);
  /// Makes `node`, the doorbell kernel of a send half, ring for the `whole` call. Returns false if
  /// that would need staging.
  absl::StatusOr<bool> Fuse(const Command& whole, GraphNode node);
  /// For a command that the host refuses because the rank is not served. If it is the receive half
  /// of a command that has started, this still holds the stream until the engine writes no more.
  void AwaitStarted(const Command& command, const expertd_launch& launch);
  absl::Status AcrossReset(absl::FunctionRef<absl::Status()> reset);

 private:
  struct Room {
    Mapping memory;
    uint64_t bytes;
    uint32_t region;
  };

  struct Lane {
    /// The last Ringing::ticket.
    uint64_t ticket = 0;
    /// Whether its last operation `starts`.
    bool has_started = false;
    /// Staging areas. The last is in use, and the others stay since graphs and queued calls may
    /// refer to them.
    std::vector<Room> rooms;
  };

  /// A command on its way.
  struct Plan {
    /// Its buffers are the worker's addresses of the memory that the engine will use.
    Command command;
    std::array<uint64_t, kBuffers> references{};
    BufferSet unseen;
    /// Present once a buffer lies outside the heap and the registered ones.
    std::optional<SharedAllocations::Use> use;

    /// The command as the engine gets it.
    Command Referenced() const;
  };

  absl::Status Resolve(Plan& plan, Stream stream);
  absl::Status StageAndSend(Plan& plan, const expertd_launch& launch);
  absl::Status Send(Plan& plan, const expertd_launch& launch);
  absl::StatusOr<const Room*> RoomOf(Lane& lane, uint64_t bytes);

  const GroupMemory& memory_;
  const View& view_;
  Board& board_;
  Backend& backend_;
  Session& session_;
  const RegionMap& registered_;
  const bool by_doorbell_;
  std::array<Lane, kLanes> lanes_;
  SharedAllocations shared_;
};

}  // namespace expertd::client
