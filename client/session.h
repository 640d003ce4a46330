#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/interruption.h"
#include "client/settings.h"
#include "client/shared_allocations.h"
#include "proto/fd_socket.h"

namespace expertd::client {

/// What the daemon settles at the join.
struct Terms {
  WindowLayout layout;
  expertd_placement placement;
  std::string placement_reason;
  int sms;
  int first_local_rank;
  int local_ranks;
  std::string transport;
  std::string transport_reason;
  std::string warning;
};

/// The node's windows and the rank's board.
struct NodeFiles {
  /// As WindowMap takes them.
  std::vector<uint64_t> window_ids;
  GroupFds fds;
};

/// A membership as the daemon knows it, and the calls that go to the daemon. It has a connection of
/// its own, whose closing the daemon takes as the worker's death. Any thread may call any method.
/// The class is abstract so that its users need not include gRPC.
class Session : public Sharer {
 public:
  /// Waits for the daemon, then for all ranks.
  static absl::StatusOr<std::unique_ptr<Session>> Join(const Settings& settings,
                                                       const Backend& backend);

  virtual const Terms& terms() const = 0;
  /// Once it is raised, every call but Leave() fails.
  virtual Interruption& interruption() = 0;
  /// While `lives` holds, calls wait for a supervisor that is being replaced. Not thread-safe.
  virtual void WatchEngine(std::function<bool()> lives) = 0;
  /// Fetches the descriptors that the join has offered. Only the first call succeeds.
  virtual absl::StatusOr<NodeFiles> FetchFds() = 0;
  /// Returns nullopt if all of the node's windows are already `mapped`.
  virtual absl::StatusOr<std::optional<NodeFiles>> FetchNewWindows(
      std::span<const uint64_t> mapped) = 0;
  /// Only the first call goes to the daemon. This and Reset() outlast a change of supervisor.
  virtual absl::Status Leave() = 0;
  virtual absl::Status Reset(int64_t wait_ms, std::span<const int32_t> wanted) = 0;
  virtual absl::Status Mask(int rank) = 0;
  /// As in "node gpu-2, pid 811"; empty where the daemon does not know.
  virtual std::string DescribeRank(int rank) const = 0;

  /// Returns an offset in the heap.
  virtual absl::StatusOr<uint64_t> Allocate(uint64_t bytes) = 0;
  virtual absl::Status Free(uint64_t offset) = 0;

  /// Each returns the new region.
  virtual absl::StatusOr<uint32_t> RegisterIpc(const IpcHandle& handle, uint64_t bytes) = 0;
  virtual absl::StatusOr<uint32_t> RegisterFd(int fd, uint64_t bytes) = 0;
  virtual absl::Status Unregister(uint32_t region) = 0;

  /// Waits for the end of a command whose buffers are references. An error is a refusal; the
  /// failure of an accepted command stays on the board.
  virtual absl::Status Launch(const Command& command, int sms) = 0;
};

}  // namespace expertd::client
