// Time and timed waits that setting the clock does not change. Abseil's own follow the wall clock.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace expertd {

/// gRPC's synchronous API tells of a cancellation only when asked, so a call that waits asks this
/// often.
constexpr absl::Duration kCancelCheck = absl::Milliseconds(25);

/// Every deadline is in terms of this. It is no date.
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

/// A condition variable. A wait may end early, so its caller looks again.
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

}  // namespace expertd
