#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "tests/soak/case.h"

namespace expertd::test {

/// What a soak has covered. It may lie in memory that processes share; one rank of each group adds.
class Census {
 public:
  /// Counts a case and its first run.
  void Add(const Case& proven, uint64_t slot_bytes);
  void AddReplayed(int operations) { replayed_ += operations; }

  int64_t operations() const { return proven_ + replayed_; }
  /// A few lines.
  std::string Describe() const;

 private:
  using Count = std::atomic<int64_t>;

  Count cases_ = 0;
  /// Operations.
  Count proven_ = 0;
  Count split_ = 0;
  Count replayed_ = 0;
  /// Batches.
  Count batches_ = 0;
  Count above_slot_ = 0;
  std::array<Count, EXPERTD_LAYOUT_EXPANDED + 1> layouts_ = {};
  std::array<Count, EXPERTD_FORMAT_CAST_NVFP4 + 1> formats_ = {};
  /// By the most tokens of any rank: up to 16, up to 256, and more. The kernels' paths part there.
  std::array<Count, 3> sizes_ = {};
};

}  // namespace expertd::test
