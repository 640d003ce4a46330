#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "absl/time/time.h"

namespace expertd {

/// Finds out whether a worker's process is stopped. Its pulse shows that from any PID namespace,
/// and also for a frozen cgroup. /proc shows a signal sooner, and for a worker that has no pulse.
class PulseWatch {
 public:
  /// Returns BoardSample::worker_stopped. `pid` is 0 for a worker in another PID namespace.
  std::optional<absl::Duration> Look(uint64_t pulse, pid_t pid, absl::Time now);

 private:
  std::optional<uint64_t> pulse_;
  absl::Time looked_at_ = absl::InfinitePast();
  /// For how long the pulse has been seen to stand still.
  absl::Duration still_;
};

}  // namespace expertd
