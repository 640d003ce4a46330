#include "daemon/common/log_queue.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <utility>

namespace expertd {

LogQueue::LogQueue(int fd, size_t max_bytes, DescribeGap describe_gap)
    : fd_(fd), max_bytes_(max_bytes), describe_gap_(std::move(describe_gap)) {
  // The new thread inherits this mask, so it takes no signal that other threads block later.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  thread_ = std::thread([this] { Run(); });
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

LogQueue::~LogQueue() {
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
    changed_.SignalAll();
  }
  thread_.join();
}

void LogQueue::Add(std::string line) {
  const absl::MutexLock lock(&mutex_);
  // After one drop, drop all lines until the writer takes the queue, so there is a single gap.
  if (gap_ != 0 || bytes_ + line.size() > max_bytes_) {
    ++gap_;
    ++dropped_;
  } else {
    bytes_ += line.size();
    lines_.push_back(std::move(line));
  }
  if (std::exchange(busy_, true)) return;
  progressed_ = SteadyNow();
  changed_.SignalAll();
}

bool LogQueue::Flush(absl::Duration limit) {
  const absl::Time deadline = SteadyNow() + limit;
  const absl::MutexLock lock(&mutex_);
  while (busy_) {
    const absl::Duration left = std::min(deadline, progressed_ + limit / 4) - SteadyNow();
    if (left <= absl::ZeroDuration()) return false;
    changed_.WaitFor(mutex_, left);
  }
  return true;
}

void LogQueue::Run() {
  uint64_t unreported = 0;
  const auto report = [&] {
    if (unreported != 0 && Write(describe_gap_(unreported))) unreported = 0;
  };
  for (;;) {
    std::vector<std::string> lines;
    uint64_t gap = 0;
    {
      const absl::MutexLock lock(&mutex_);
      busy_ = !lines_.empty() || gap_ != 0;
      changed_.SignalAll();
      while (!busy_ && !closed_) changed_.WaitFor(mutex_, absl::InfiniteDuration());
      if (!busy_) return;
      lines.swap(lines_);
      bytes_ = 0;
      gap = std::exchange(gap_, 0);
    }
    for (const std::string& line : lines) {
      report();
      if (Write(line)) continue;
      // The disk is full, or the reader has gone. Either may recover, so keep trying.
      ++unreported;
      ++dropped_;
    }
    unreported += gap;
    report();
  }
}

// One write for each line keeps the lines of processes that share a pipe apart.
bool LogQueue::Write(absl::string_view line) {
  while (!line.empty()) {
    if (const ssize_t written = write(fd_, line.data(), line.size()); written > 0) {
      line.remove_prefix(written);
    } else if (written < 0 && errno == EAGAIN) {
      pollfd room{.fd = fd_, .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (written == 0 || errno != EINTR) {
      return false;
    }
  }
  const absl::MutexLock lock(&mutex_);
  progressed_ = SteadyNow();
  return true;
}

}  // namespace expertd
