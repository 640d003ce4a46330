#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"

namespace expertd {

/// Queues log lines for a descriptor that may stall. Only the queue's own thread writes, and lines
/// that find the queue full are dropped. spdlog's asynchronous logger is not used because it can
/// neither bound a flush nor mark the place of a gap. It is thread-safe.
class LogQueue {
 public:
  /// Makes the line that reports a gap of `lines` dropped lines.
  using DescribeGap = std::function<std::string(uint64_t lines)>;

  /// Up to `max_bytes` may be queued, besides the batch that is being written.
  LogQueue(int fd, size_t max_bytes, DescribeGap describe_gap);
  /// Blocks until all lines are written, so a process that must exit should not destroy the queue.
  ~LogQueue();

  void Add(std::string line) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Returns whether all lines have been dealt with. It gives up after `limit`, or sooner if the
  /// reader takes nothing for a quarter of that.
  bool Flush(absl::Duration limit) ABSL_LOCKS_EXCLUDED(mutex_);
  uint64_t dropped() const { return dropped_; }

 private:
  void Run() ABSL_LOCKS_EXCLUDED(mutex_);
  bool Write(absl::string_view line) ABSL_LOCKS_EXCLUDED(mutex_);

  const int fd_;
  const size_t max_bytes_;
  const DescribeGap describe_gap_;
  std::atomic<uint64_t> dropped_ = 0;

  absl::Mutex mutex_;
  Condition changed_;
  std::vector<std::string> lines_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  /// Lines that have been dropped since the last of `lines_`.
  uint64_t gap_ ABSL_GUARDED_BY(mutex_) = 0;
  /// Whether the writer thread has work, and when it last made progress.
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time progressed_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace expertd
