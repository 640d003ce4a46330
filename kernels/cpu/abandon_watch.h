#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace expertd::cpu {

/// Takes an engine's thread out of a command that its doorbell kernel has abandoned.
///
/// A process can be stopped between any two instructions, and continued after the caller has reused
/// its buffers. No check in the protocol could catch that. So a timer signals the thread while it
/// serves. After a stop the signal is pending, and its handler runs before the thread resumes.
class AbandonWatch {
 public:
  /// Watches LaneControl::abandoned for the calling thread, which alone may use the object.
  explicit AbandonWatch(const uint64_t& abandoned);
  AbandonWatch(const AbandonWatch&) = delete;
  AbandonWatch& operator=(const AbandonWatch&) = delete;
  ~AbandonWatch();

  /// Calls `serve`, and jumps out of it at any point once the word is nonzero. `serve` must
  /// therefore hold no lock and own nothing, as is true of all code that also runs on a GPU.
  void Run(absl::FunctionRef<void()> serve);

 private:
  void SetInterval(uint64_t ns) const;

  const uint64_t& abandoned_;
  /// The timer's id, or -1 if none could be created, which leaves only the protocol's checks.
  int timer_ = -1;
};

}  // namespace expertd::cpu
