#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/fd.h"
#include "base/status.h"
#include "daemon/common/log.h"

namespace expertd {

/// The supervisor's engine processes. Any thread may start or dismiss one; the main thread reaps.
class Children {
 public:
  /// Gets words on how the process ended, such as "was killed by signal 9".
  using OnExit = std::function<void(const std::string& how)>;

  /// `timer` is a timerfd on CLOCK_MONOTONIC. When it fires, the owner calls KillOverdue().
  /// `exits` is an epoll instance. When it is ready, the owner calls Reap().
  Children(Fd timer, Fd exits, LogLevel log_level)
      : timer_(std::move(timer)), exits_(std::move(exits)), log_level_(log_level) {}

  /// Runs this program again, as an engine that has `link` and no other descriptor of the daemon's.
  absl::StatusOr<pid_t> Spawn(int link, OnExit on_exit) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Takes charge of an engine that an earlier supervisor has started.
  absl::Status Adopt(pid_t pid, OnExit on_exit) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Notes that an engine has been told to end. It is killed only after a long grace, as killing a
  /// process with a kernel running faults the other clients of an MPS server.
  void Dismiss(pid_t pid) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Calls `on_exit`, with no lock held, for each engine that has ended.
  void Reap() ABSL_LOCKS_EXCLUDED(mutex_);
  void KillOverdue() ABSL_LOCKS_EXCLUDED(mutex_);

  bool empty() const ABSL_LOCKS_EXCLUDED(mutex_);
  int timer() const { return timer_.get(); }
  int exits() const { return exits_.get(); }

 private:
  struct Child {
    OnExit on_exit;
    /// On the monotonic clock.
    absl::Duration kill_at = absl::InfiniteDuration();
    /// A pidfd, for one that is adopted.
    Fd process;
  };

  void SetTimer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Fd timer_;
  const Fd exits_;
  const LogLevel log_level_;
  mutable absl::Mutex mutex_;
  /// A pid stays here until it is reaped, so it cannot be another process's.
  std::map<pid_t, Child> children_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
