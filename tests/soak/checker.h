#pragma once

#include <array>
#include <cstdint>

#include "tests/operations/rank.h"
#include "tests/soak/comparison.h"

namespace expertd::test {

/// Delays a rank and compares its results, on its lanes' streams. CUDA graphs can capture both.
class Checker {
 public:
  /// `seed` decides the delays.
  static absl::StatusOr<Checker> Create(Rank& rank, uint64_t seed);

  Rank& rank() const { return *rank_; }

  /// Holds the lane for a time that is drawn anew on each replay.
  absl::Status Delay(int lane);
  absl::Status Compare(const Comparison& comparison, int lane);
  /// What has been found since the last call. Both lanes are quiet.
  absl::StatusOr<Findings> TakeFindings();

 private:
  struct State {
    Findings findings;
    std::array<uint64_t, kLanes> delays;
  };

  Checker(Rank& rank, Mapping memory) : rank_(&rank), memory_(std::move(memory)) {}

  /// In the device's memory.
  State* state() const { return reinterpret_cast<State*>(memory_.get()); }

  Rank* rank_;
  Mapping memory_;
};

}  // namespace expertd::test
