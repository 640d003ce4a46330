#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <list>

#include "absl/synchronization/mutex.h"

namespace expertd {

/// Runs work that may block, on a thread each, for callers that must not block. It is thread-safe.
class BackgroundTasks {
 public:
  void Start(std::function<void()> work) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    running_.push_back(std::async(std::launch::async, std::move(work)));
  }

  /// Releases the tasks that have finished, and whatever they hold.
  void Tidy() ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    running_.remove_if([](const std::future<void>& task) {
      return task.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  }

  bool empty() const ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    return running_.empty();
  }

 private:
  mutable absl::Mutex mutex_;
  /// A future's destructor waits for its task.
  std::list<std::future<void>> running_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
