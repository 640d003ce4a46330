#pragma once

#include <map>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "daemon/supervisor/engines/checkpoint.h"
#include "daemon/supervisor/engines/heap.h"
#include "expertd/v1/admin.pb.h"

namespace expertd {

/// The supervisor's table of a rank's memory: the buffers in its heap, and the regions that its
/// worker has registered. A change is in the checkpoint before its call returns, and one that the
/// checkpoint cannot take is not made. It is thread-safe.
class RankMemory {
 public:
  /// What an engine needs to open a region.
  struct Region {
    v1::RegisterRequest memory;
    /// Null for memory that has an IPC handle.
    std::shared_ptr<const Fd> file;
  };
  using Regions = std::map<uint32_t, Region>;

  explicit RankMemory(Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  /// The heap has no room until this call. The checkpoint must already list the given contents.
  void Open(uint64_t heap_bytes, Heap::Ranges buffers = {}, Regions regions = {})
      ABSL_LOCKS_EXCLUDED(mutex_);

  /// Returns an offset in the heap.
  absl::StatusOr<uint64_t> Allocate(uint64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Free(uint64_t offset) ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Status AddRegion(uint32_t number, Region region) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Does nothing for an unknown number.
  absl::Status RemoveRegion(uint32_t number) ABSL_LOCKS_EXCLUDED(mutex_);
  Regions regions() const ABSL_LOCKS_EXCLUDED(mutex_);

  void Describe(v1::RankStatus& status) const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  Checkpoint& checkpoint_;
  mutable absl::Mutex mutex_;
  Heap heap_ ABSL_GUARDED_BY(mutex_){0};
  Regions regions_ ABSL_GUARDED_BY(mutex_);
  uint64_t registered_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace expertd
