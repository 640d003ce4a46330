// Seeded choices of batches.
#pragma once

#include <random>

#include "tests/protocol/trip.h"

namespace expertd::test {

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  uint32_t Bits() { return engine_(); }
  int Between(int low, int high) { return low + static_cast<int>(Bits() % (high - low + 1)); }
  bool Flip() { return Between(0, 1) == 0; }

  /// In the token or expert layout, of BF16 or FP8.
  expertd_shape Shape(int max_tokens) {
    return {static_cast<expertd_layout>(Between(0, 1)),
            static_cast<expertd_format>(Between(EXPERTD_FORMAT_BF16, EXPERTD_FORMAT_CAST_FP8_POW2)),
            8 * Between(1, 160),
            Between(1, 24),
            Between(1, 6),
            max_tokens};
  }

  /// Small batches have code of their own, so they are as likely as the rest.
  int MaxTokens() { return Flip() ? Between(1, kMaxUnsummedTokens) : Between(17, 48); }

  reference::Batch Batch(const expertd_shape& shape, int ranks) {
    std::vector<int> tokens(ranks);
    for (int& count : tokens)
      count = Between(0, 3) == 0 ? shape.max_tokens : Between(0, shape.max_tokens);
    const auto routing = static_cast<reference::Routing>(Between(0, 3));
    return MakeBatch(shape, tokens, routing, Bits());
  }

 private:
  std::mt19937 engine_;
};

}  // namespace expertd::test
