#pragma once

#include <array>
#include <optional>
#include <vector>

#include "client/memory.h"
#include "client/regions.h"
#include "client/session.h"
#include "client/shared_allocations.h"

namespace expertd::client {

/// Takes a worker's commands to its engine, by doorbell or by gRPC, and lets the engine see their
/// buffers. It uses in place those of the heap, registered ones, and any that can be shared, and
/// stages the rest. One thread at a time may use each lane.
class EngineRoute {
 public:
  /// All the arguments outlive it.
  EngineRoute(const GroupMemory& memory, Backend& backend, Session& session,
              const RegionMap& registered, expertd_entry entry);

  /// Takes so much room for staging at once, half for each lane.
  absl::Status Reserve(uint64_t staging_bytes);
  /// Takes a checked command whose buffers are addresses.
  absl::Status Submit(Command command, const expertd_launch& launch);
  /// Takes a command that the host refuses since the rank is not served. If that is the receive
  /// half of one that has started, the stream still waits until the engine writes no more.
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
    /// The last one is in use. Graphs and queued calls may name the others, so they stay.
    std::vector<Room> rooms;
  };

  /// A command on its way.
  struct Plan {
    /// With the addresses that the engine's buffers have here.
    Command command;
    std::array<uint64_t, kBuffers> references{};
    BufferSet unseen;
    /// Present once a buffer lies outside the heap and the registered ones.
    std::optional<SharedAllocations::Use> use;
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
