#pragma once

#include <atomic>

#include "expertd/expertd.h"

namespace expertd::client {

/// Reports a failure that nobody asks about, as one in a replayed graph. Any thread may call any
/// method.
class Watcher {
 public:
  /// Holds the watcher back while a call waits that reports failures itself, or makes them moot.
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

 private:
  static void Watch(expertd_group* group);

  std::atomic<expertd_watch_function> function_ = nullptr;
  std::atomic<int> pauses_ = 0;
  std::atomic<bool> started_ = false;
};

}  // namespace expertd::client
