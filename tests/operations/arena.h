#pragma once

#include <map>

#include "absl/synchronization/mutex.h"
#include "kernels/host/backend.h"

namespace expertd::test {

/// Hands out pieces of one allocation. Allocating on a GPU for each operation would be slow, and
/// cudaFree waits for the kernels of other threads.
class Arena {
 public:
  Arena(Mapping memory, uint64_t bytes) : memory_(std::move(memory)), bytes_(bytes) {}

  /// The first free piece that fits, aligned to 256 bytes. It must not outlive the arena.
  absl::StatusOr<Mapping> Take(uint64_t bytes);

 private:
  const Mapping memory_;
  const uint64_t bytes_;
  absl::Mutex mutex_;
  /// The end of each piece in use, by its start.
  std::map<uint64_t, uint64_t> taken_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd::test
