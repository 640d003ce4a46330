#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace expertd::cpu {

/// Takes an engine's thread out of a command that its doorbell kernel has abandoned.
///
/// A process can be stopped between any two instructions, and continued when the caller's buffers
/// hold something else. No check in the protocol could come in time. So a timer signals the thread
/// while it serves. After a stop that signal is pending, and its handler runs before the thread
/// does.
class AbandonWatch {
 public:
  /// Watches LaneControl::abandoned for the calling thread, which alone may use the object.
  explicit AbandonWatch(const uint64_t& abandoned);
  AbandonWatch(const AbandonWatch&) = delete;
  AbandonWatch& operator=(const AbandonWatch&) = delete;
  ~AbandonWatch();

  /// Calls `serve`, and leaves it wherever it is once the word is not 0. It must therefore hold no
  /// lock and own nothing, as is true of all code that also runs on a GPU.
  void Run(absl::FunctionRef<void()> serve);

 private:
  void SetInterval(uint64_t ns) const;

  const uint64_t& abandoned_;
  /// The kernel's number for the timer, or -1 if the process may have no more. Then only the
  /// protocol's own checks remain.
  int timer_ = -1;
};

}  // namespace expertd::cpu
