#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "absl/time/time.h"

namespace expertd {

/// Detects that a worker's process is stopped. The pulse, a heartbeat counter on the board, shows
/// that from any PID namespace, and also for a frozen cgroup. /proc shows a stop signal sooner, and
/// works for a worker with no pulse.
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
