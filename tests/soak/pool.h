#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "tests/soak/case.h"

namespace expertd::test {

/// The cases that a rank replays. All ranks of a group make the same calls, with the same `seed`.
class Pool {
 public:
  static constexpr int kCases = 32;

  Pool(Checker& checker, uint64_t seed) : checker_(checker), seed_(seed), order_(seed) {}

  /// Proves a new case, which takes the place of the oldest.
  absl::StatusOr<const Case*> Renew();
  /// Replays `count` cases in random order, on both lanes at once, and waits for them. Returns
  /// their operations. Fails unless every one was compared and none differed.
  absl::StatusOr<int> Replay(int count);
  /// Frees all cases. Later ones are new.
  void Clear();

 private:
  absl::Status Judge();

  Checker& checker_;
  const uint64_t seed_;
  Dice order_;
  uint32_t next_number_ = 0;
  /// Cases since the last Clear().
  int added_ = 0;
  /// Comparisons since the findings were last taken.
  uint32_t queued_ = 0;
  std::array<std::unique_ptr<Case>, kCases> cases_;
};

}  // namespace expertd::test
