// Time and timed waits that setting the clock does not change. Abseil's own follow the wall clock.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace expertd {

/// gRPC's synchronous API tells of a cancellation only when asked, so a call that waits asks this
/// often.
constexpr absl::Duration kCancelCheck = absl::Milliseconds(25);

/// The monotonic clock, on which every deadline is measured. Its value is not a date.
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

/// The date, for names and stamps. It can jump either way, so no wait may depend on it.
inline absl::Time WallNow() { return absl::FromChrono(std::chrono::system_clock::now()); }

/// A condition variable. A wait may end early, so the caller must recheck its condition.
class Condition {
 public:
  void WaitFor(absl::Mutex& mutex, absl::Duration limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Lockable lockable{mutex};
    variable_.wait_for(lockable, absl::ToChronoNanoseconds(std::min(limit, absl::Hours(1))));
  }
  void SignalAll() { variable_.notify_all(); }

 private:
  struct Lockable {
    void lock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.Lock(); }
    void unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.Unlock(); }

    absl::Mutex& mutex;
  };

  std::condition_variable_any variable_;
};

/// A one-shot event for any number of threads. A thread that has seen it fire may destroy it.
class Notification {
 public:
  /// Waits for a Notify() whose effect has been seen, but which has not returned yet.
  ~Notification() { const std::scoped_lock lock(mutex_); }

  void Notify() {
    const std::scoped_lock lock(mutex_);
    notified_ = true;
    variable_.notify_all();
  }

  /// Both return whether Notify() has been called. `deadline` is in terms of SteadyNow().
  bool WaitFor(absl::Duration limit) const { return WaitUntil(SteadyNow() + limit); }
  bool WaitUntil(absl::Time deadline) const {
    std::unique_lock lock(mutex_);
    while (!notified_) {
      const absl::Duration left = deadline - SteadyNow();
      if (left <= absl::ZeroDuration()) return false;
      variable_.wait_for(lock, absl::ToChronoNanoseconds(std::min(left, absl::Hours(1))));
    }
    return true;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable variable_;
  std::atomic<bool> notified_ = false;
};

}  // namespace expertd
