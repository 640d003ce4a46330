// Counters that cross the limits of narrower integers.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

/// Enough operations on each lane to cross a boundary that lies three ahead, by every path.
void CrossTheBoundary(Rank& rank) {
  for (int step = 0; step < 6; ++step) {
    const expertd_layout layout = step % 3 == 0 ? EXPERTD_LAYOUT_EXPERT : EXPERTD_LAYOUT_TOKEN;
    EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, layout, step),
                          {.memory = Memory::kHeap, .lane = step % 2, .split = step == 4}));
  }
}

GroupOptions Below(uint64_t boundary) { return {.ranks = 2, .first_sequence = boundary - 3}; }

TEST_P(Operations, SequenceCrosses32Bits) {
  RunGroups(GetParam(), {Below(uint64_t{1} << 32)}, CrossTheBoundary);
}

/// A flag grows by 256 for each step, or for every second one, so it gets there that much sooner.
TEST_P(Long, CountersCross16And31And32Bits) {
  std::vector<GroupOptions> groups;
  for (const int bits : {16, 31, 16 - 8, 31 - 8, 32 - 8, 16 - 7, 32 - 7, 47}) {
    groups.push_back(Below(uint64_t{1} << bits));
  }
  RunGroups(GetParam(), groups, CrossTheBoundary);
}

/// The doorbell counts its rings in 16 bits, while the kernel stays resident.
TEST_P(Long, MoreThan65536Pings) {
  const Mode mode = GetParam();
  if (!mode.doorbell() && mode.placement == EXPERTD_PLACEMENT_INLINE) {
    GTEST_SKIP() << "gRPC reaches the engine in either placement, so the other one covers this";
  }
  RunGroups(mode, {{.ranks = 1, .park_after_us = 5'000'000}}, [](Rank& rank) {
    for (int ping = 0; ping < 66'000 && !rank.worker().overdue(); ++ping) {
      ASSERT_OK(rank.group().Ping(rank.launch()));
    }
    CrossTheBoundary(rank);
  });
}

}  // namespace
}  // namespace expertd::test
