#pragma once

#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/common/log.h"

namespace expertd {

/// Logs one kind of line that others can cause at will, at a rate that cannot flood the log. It is
/// thread-safe.
class RefusalLog {
 public:
  /// The rate limit: a burst of this many lines, and then one in each interval.
  static constexpr int kBurst = 10;
  static constexpr absl::Duration kInterval = absl::Seconds(5);

  void Log(LogLevel level, absl::string_view message, const LogFields& fields = {}) {
    constexpr size_t kMaxBytes = 2048;
    const std::optional<int64_t> left_out = Admit(SteadyNow());
    if (!left_out) return;
    std::string line(message.substr(0, kMaxBytes));
    if (*left_out != 0)
      absl::StrAppend(&line, " (", *left_out, " more of this kind were left out)");
    expertd::Log(level, line, fields);
  }

  /// If a line may pass at `now`, returns how many were suppressed since the last that passed.
  std::optional<int64_t> Admit(absl::Time now) {
    const std::scoped_lock lock(mutex_);
    if (rested_ > now + (kBurst - 1) * kInterval) {
      ++left_out_;
      return std::nullopt;
    }
    rested_ = std::max(rested_, now) + kInterval;
    return std::exchange(left_out_, 0);
  }

 private:
  std::mutex mutex_;
  /// When a whole burst may pass again.
  absl::Time rested_ = absl::InfinitePast();
  int64_t left_out_ = 0;
};

}  // namespace expertd
