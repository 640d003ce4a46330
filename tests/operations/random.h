// Seeded random shapes, routings and options.
#pragma once

#include <cstdint>
#include <random>

#include "reference/batch.h"
#include "tests/operations/options.h"

namespace expertd::test {

/// The standard's distributions differ between libraries, and its engines do not.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  uint64_t Bits() { return engine_(); }
  int Below(int count) { return static_cast<int>(engine_() % count); }
  bool Flip() { return Below(2) == 0; }
  /// From 1 to 2^bits, with each order of magnitude as likely as any other.
  int Size(int bits) { return 1 + Below(2 << Below(bits)); }

 private:
  std::mt19937_64 engine_;
};

// `shared` dice fall alike on all ranks of a group, and `own` dice do not.

/// A batch that the rank's group takes. Its tokens are few enough for all ranks together to receive
/// about `values` values at most, but one token is never too many.
reference::Batch RandomBatch(Dice& shared, Rank& rank, int values);

Options RandomOptions(Dice& shared, Dice& own, Rank& rank, const reference::Batch& batch, int lane);

}  // namespace expertd::test
