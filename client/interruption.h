#pragma once

#include <atomic>
#include <cstdint>

namespace expertd::client {

/// Whether a rank's calls should stop waiting. The program asks for that through the word that it
/// gave at the join, and the library calls Raise() when the rank leaves.
class Interruption {
 public:
  /// `word` may be null.
  explicit Interruption(const int32_t* word) : word_(word) {}

  void Raise() { raised_ = true; }
  bool raised() const { return raised_ || by_program(); }
  bool by_program() const {
    return word_ != nullptr && __atomic_load_n(word_, __ATOMIC_RELAXED) != 0;
  }

 private:
  const int32_t* const word_;
  std::atomic<bool> raised_ = false;
};

}  // namespace expertd::client
