#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/fd.h"

namespace expertd::test {

/// A pipe for a daemon's log, as a log collector would give it, whose reader can stall.
class LogPipe {
 public:
  /// Copies all that comes to `file`.
  explicit LogPipe(Fd file);
  ~LogPipe();

  int writing_end() const { return writing_.get(); }

  /// Fills the pipe and stops reading, so that the very next write blocks.
  void Stall();
  void Resume();

 private:
  void Copy();

  const Fd file_;
  Fd reading_;
  Fd writing_;
  std::mutex mutex_;
  bool stalled_ = false;
  std::atomic<bool> closed_ = false;
  std::thread thread_;
};

}  // namespace expertd::test
