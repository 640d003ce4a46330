#pragma once

#include <atomic>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "expertd/expertd.h"

namespace expertd::client {

/// Reports failures that the program does not ask about, such as those in a replayed graph. Any
/// thread may call any method.
class Watcher {
 public:
  /// Suspends the watcher during a call that reports failures itself, or clears them.
  class Pause {
   public:
    explicit Pause(Watcher& watcher) : watcher_(watcher) { ++watcher_.pauses_; }
    Pause(const Pause&) = delete;
    ~Pause() { --watcher_.pauses_; }

   private:
    Watcher& watcher_;
  };

  /// `group` is the one whose member has this watcher.
  void Start(expertd_group* group, expertd_watch_function function);
  void Stop() { function_ = nullptr; }
  /// Takes the failure for which the watch function is being called, until that function returns.
  /// The function may block on a lock, and a program that checks meanwhile must still get the
  /// error. `lane` may be kAllLanes.
  absl::Status TakeUntold(int lane);

 private:
  static void Watch(expertd_group* group);

  absl::Mutex mutex_;
  absl::Status untold_ ABSL_GUARDED_BY(mutex_);
  int untold_lane_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<expertd_watch_function> function_ = nullptr;
  std::atomic<int> pauses_ = 0;
  std::atomic<bool> started_ = false;
};

}  // namespace expertd::client
