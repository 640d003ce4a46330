#pragma once

#include <array>
#include <map>
#include <memory>

#include "expertd/client.h"
#include "tests/operations/arena.h"
#include "tests/operations/mode.h"
#include "tests/support/workers.h"

namespace expertd::test {

enum class Memory {
  /// Outside the window: ordinary memory. On the CPU none of that can be shared with an engine, so
  /// a mode that is not to stage takes kSharedFd.
  kOutside,
  kHeap,
  /// Registered by VMM handle, or by memfd.
  kSharedFd,
  /// Registered by CUDA IPC handle. The CPU has none, and takes a second memfd.
  kIpc,
};

inline constexpr std::array kMemories = {Memory::kOutside, Memory::kHeap, Memory::kSharedFd,
                                         Memory::kIpc};

/// A worker's membership of a group, with its device, memory and one stream for each lane.
class Rank {
 public:
  /// Each kind of memory gets `options.heap_bytes`, at its first use.
  static absl::StatusOr<std::unique_ptr<Rank>> Join(Worker& worker, Backend& device, Mode mode,
                                                    const expertd_join_options& options);

  int id() const { return info_.rank; }
  int ranks() const { return info_.ranks; }
  Mode mode() const { return mode_; }
  Worker& worker() { return worker_; }
  Backend& device() { return device_; }
  Group& group() { return group_; }
  /// As reference::Batch::node_starts.
  const std::vector<int>& summing_nodes() const { return summing_nodes_; }
  void set_summing_nodes(std::vector<int> starts) { summing_nodes_ = std::move(starts); }

  Stream stream(int lane = 0) const { return streams_[lane].get(); }
  expertd_launch launch(int lane = 0) const { return {.stream = stream(lane), .lane = lane}; }
  absl::Status Quiet(int lane = 0) { return group_.Quiet(stream(lane)); }

  absl::StatusOr<Mapping> Take(Memory memory, uint64_t bytes);
  /// New memory that is not registered, and the descriptor that would register it.
  absl::StatusOr<std::pair<Mapping, Fd>> MapNewShared(uint64_t bytes);

  /// Copies on the lane's stream, and waits.
  absl::Status Copy(void* to, const void* from, uint64_t bytes, int lane = 0);

  /// Leaves once no rank has anything running. Fails if a failure has gone unreported.
  absl::Status Leave();

 private:
  Rank(Worker& worker, Backend& device, Mode mode, Group group)
      : worker_(worker),
        device_(device),
        mode_(mode),
        info_(group.info()),
        group_(std::move(group)) {}

  absl::StatusOr<Mapping> Provide(Memory memory, uint64_t bytes);

  Worker& worker_;
  Backend& device_;
  const Mode mode_;
  const expertd_group_info info_;
  std::vector<int> summing_nodes_;
  std::array<std::shared_ptr<void>, kLanes> streams_;
  absl::Mutex mutex_;
  /// Declared before the group, so that registered memory outlives the engine's use of it.
  std::map<Memory, Arena> arenas_ ABSL_GUARDED_BY(mutex_);
  Group group_;
};

}  // namespace expertd::test
