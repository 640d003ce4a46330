#include "daemon/supervisor/engines/children.h"

#include <spawn.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "daemon/common/link.h"
#include "daemon/common/process.h"

namespace expertd {
namespace {

constexpr absl::Duration kGrace = absl::Seconds(30);

absl::Duration MonotonicNow() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return absl::DurationFromTimespec(now);
}

}  // namespace

absl::StatusOr<pid_t> Children::Spawn(int link, OnExit on_exit) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_adddup2(&actions, link, kEngineLinkFd);
  posix_spawn_file_actions_addclosefrom_np(&actions, kEngineLinkFd + 1);

  const std::string level(kLogLevelNames[static_cast<size_t>(log_level_)]);
  const char* arguments[] = {"expertd", kEngineArgument, level.c_str(), nullptr};

  // The child inherits the mask that blocks SIGINT and SIGTERM, so they cannot end it before it
  // ignores them. The lock keeps Reap() from missing a child that ends at once.
  const absl::MutexLock lock(&mutex_);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, "/proc/self/exe", &actions, nullptr,
                                const_cast<char**>(arguments), environ);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start an engine");
  children_[pid] = {std::move(on_exit)};
  return pid;
}

absl::Status Children::Adopt(pid_t pid, OnExit on_exit) {
  Fd process = OpenProcess(pid);
  epoll_event event{.events = EPOLLIN | EPOLLONESHOT, .data = {.fd = pid}};
  const absl::MutexLock lock(&mutex_);
  if (epoll_ctl(exits_.get(), EPOLL_CTL_ADD, process.get(), &event) != 0) {
    return absl::ErrnoToStatus(errno, "cannot watch an engine");
  }
  children_[pid] = {.on_exit = std::move(on_exit), .process = std::move(process)};
  return absl::OkStatus();
}

void Children::Dismiss(pid_t pid) {
  const absl::MutexLock lock(&mutex_);
  const auto child = children_.find(pid);
  if (child == children_.end()) return;
  child->second.kill_at = std::min(child->second.kill_at, MonotonicNow() + kGrace);
  SetTimer();
}

void Children::Reap() {
  for (;;) {
    std::string how = "has ended";
    OnExit on_exit;
    {
      const absl::MutexLock lock(&mutex_);
      int status = 0;
      pid_t pid = waitpid(-1, &status, WNOHANG);
      if (epoll_event event{}; pid > 0) {
        how = DescribeExit(status);
      } else if (epoll_wait(exits_.get(), &event, 1, 0) == 1) {
        pid = event.data.fd;
      } else {
        return;
      }
      // As a container's first process, the supervisor also inherits orphans.
      auto child = children_.extract(pid);
      if (child.empty()) continue;
      on_exit = std::move(child.mapped().on_exit);
      SetTimer();
    }
    on_exit(how);
  }
}

void Children::KillOverdue() {
  const absl::MutexLock lock(&mutex_);
  for (auto& [pid, child] : children_) {
    if (child.kill_at > MonotonicNow()) continue;
    Log(LogLevel::kError, absl::StrFormat("killing engine %d, which was told to end %s ago", pid,
                                          absl::FormatDuration(kGrace)));
    kill(pid, SIGKILL);
    child.kill_at = absl::InfiniteDuration();
  }
  SetTimer();
}

bool Children::empty() const {
  const absl::MutexLock lock(&mutex_);
  return children_.empty();
}

void Children::SetTimer() {
  absl::Duration next = absl::InfiniteDuration();
  for (const auto& [pid, child] : children_) next = std::min(next, child.kill_at);
  // Zeros disarm the timer. Either setting clears an expiry.
  itimerspec setting{};
  if (next != absl::InfiniteDuration()) setting.it_value = absl::ToTimespec(next);
  timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace expertd
