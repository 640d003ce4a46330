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
#include "base/clock.h"
#include "daemon/common/link.h"
#include "daemon/common/process.h"

namespace expertd {
namespace {

constexpr absl::Duration kGrace = absl::Seconds(30);

}  // namespace

absl::StatusOr<pid_t> Children::Spawn(int link, OnExit on_exit,
                                      absl::FunctionRef<absl::Status()> admit) {
  {
    const absl::MutexLock lock(&mutex_);
    ++spawning_;
  }
  const absl::Status admitted = admit();
  absl::StatusOr<pid_t> pid = admitted.ok() ? StartProcess(link) : admitted;

  const absl::MutexLock lock(&mutex_);
  const bool runs = pid.ok() && !unclaimed_.contains(*pid);
  if (runs) {
    children_[*pid] = {std::move(on_exit)};
  } else if (pid.ok()) {
    claimed_.push_back({*pid, unclaimed_.extract(*pid).mapped(), std::move(on_exit)});
  }
  if (--spawning_ == 0) unclaimed_.clear();
  // No child will raise SIGCHLD, but the main thread must report the exit or recheck empty().
  if (!runs) kill(getpid(), SIGCHLD);
  return pid;
}

absl::StatusOr<pid_t> Children::StartProcess(int link) const {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_adddup2(&actions, link, kEngineLinkFd);
  posix_spawn_file_actions_addclosefrom_np(&actions, kEngineLinkFd + 1);

  const std::string level(kLogLevelNames[static_cast<size_t>(log_level_)]);
  const char* arguments[] = {"expertd", kEngineArgument, level.c_str(), nullptr};

  // The child inherits the mask that blocks SIGINT and SIGTERM, so neither signal can end it before
  // it has set them to be ignored.
  pid_t pid = 0;
  const int error = posix_spawn(&pid, program_.c_str(), &actions, nullptr,
                                const_cast<char**>(arguments), environ);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start an engine");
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
  child->second.kill_at = std::min(child->second.kill_at, SteadyNow() + kGrace);
  SetTimer();
}

void Children::Reap() {
  while (const std::optional<Exit> exit = NextExit()) exit->on_exit(exit->pid, exit->how);
}

std::optional<Children::Exit> Children::NextExit() {
  const absl::MutexLock lock(&mutex_);
  if (!claimed_.empty()) {
    Exit exit = std::move(claimed_.front());
    claimed_.pop_front();
    return exit;
  }
  for (;;) {
    std::string how = "has ended";
    int status = 0;
    pid_t pid = waitpid(-1, &status, WNOHANG);
    if (epoll_event event{}; pid > 0) {
      how = DescribeExit(status);
    } else if (epoll_wait(exits_.get(), &event, 1, 0) == 1) {
      pid = event.data.fd;
    } else {
      return std::nullopt;
    }
    if (auto child = children_.extract(pid)) {
      SetTimer();
      return Exit{pid, std::move(how), std::move(child.mapped().on_exit)};
    }
    // As a container's first process, the supervisor also inherits orphans.
    if (spawning_ > 0) unclaimed_[pid] = std::move(how);
  }
}

void Children::KillOverdue() {
  std::vector<pid_t> killed;
  {
    const absl::MutexLock lock(&mutex_);
    for (auto& [pid, child] : children_) {
      if (child.kill_at > SteadyNow()) continue;
      // Another process reaps an adopted engine, so its pid may already be someone else's.
      if (child.process.valid()) {
        KillProcess(child.process);
      } else {
        kill(pid, SIGKILL);
      }
      killed.push_back(pid);
      child.kill_at = absl::InfiniteFuture();
    }
    SetTimer();
  }
  for (const pid_t pid : killed) {
    Log(LogLevel::kError, absl::StrFormat("killing engine %d, which was told to end %s ago", pid,
                                          absl::FormatDuration(kGrace)));
  }
}

bool Children::empty() const {
  const absl::MutexLock lock(&mutex_);
  return children_.empty() && spawning_ == 0 && claimed_.empty();
}

void Children::SetTimer() {
  absl::Time next = absl::InfiniteFuture();
  for (const auto& [pid, child] : children_) next = std::min(next, child.kill_at);
  // Zeros disarm the timer, and any setting clears an expiry. SteadyNow() reads the timer's clock.
  itimerspec setting{};
  if (next != absl::InfiniteFuture()) setting.it_value = absl::ToTimespec(next);
  timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace expertd
