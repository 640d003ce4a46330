#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/fd.h"
#include "base/status.h"
#include "daemon/common/log.h"

namespace expertd {

/// The supervisor's engine processes. Any thread may start or dismiss one; the main thread reaps.
class Children {
 public:
  /// `how` describes the exit, as in "was killed by signal 9".
  using OnExit = std::function<void(pid_t pid, const std::string& how)>;

  /// `timer` is a timerfd on CLOCK_MONOTONIC. When it fires, the owner calls KillOverdue().
  /// `exits` is an epoll instance. When it is ready, and at SIGCHLD, the owner calls Reap().
  Children(Fd timer, Fd exits, LogLevel log_level, std::string program = "/proc/self/exe")
      : timer_(std::move(timer)),
        exits_(std::move(exits)),
        log_level_(log_level),
        program_(std::move(program)) {}

  /// Runs the program as an engine that inherits `link` and no other descriptor of the daemon's.
  /// `admit` may veto the start. It is called after empty() has turned false, so once `admit`
  /// always refuses and empty() is true, no further child can appear.
  absl::StatusOr<pid_t> Spawn(int link, OnExit on_exit, absl::FunctionRef<absl::Status()> admit)
      ABSL_LOCKS_EXCLUDED(mutex_);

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
    absl::Time kill_at = absl::InfiniteFuture();
    /// A pidfd, for an adopted engine only.
    Fd process;
  };

  struct Exit {
    pid_t pid;
    std::string how;
    OnExit on_exit;
  };

  absl::StatusOr<pid_t> StartProcess(int link) const;
  std::optional<Exit> NextExit() ABSL_LOCKS_EXCLUDED(mutex_);
  void SetTimer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Fd timer_;
  const Fd exits_;
  const LogLevel log_level_;
  const std::string program_;
  mutable absl::Mutex mutex_;
  /// A pid stays here until its exit is seen. Until then a spawned child's pid cannot be reused.
  std::map<pid_t, Child> children_ ABSL_GUARDED_BY(mutex_);
  /// Calls of Spawn() that are under way.
  int spawning_ ABSL_GUARDED_BY(mutex_) = 0;
  /// Exits of unknown pids reaped during a Spawn(), which may be of the process that it started.
  std::map<pid_t, std::string> unclaimed_ ABSL_GUARDED_BY(mutex_);
  /// The exits that a Spawn() has recognised as its own, for the next Reap() to report.
  std::deque<Exit> claimed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
