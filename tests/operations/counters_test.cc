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

/// The lane's next sequence number, which only an error shows.
int64_t NextSequence(Rank& rank) {
  Batch batch = SmallBatch(rank, EXPERTD_LAYOUT_TOKEN);
  batch.ids[0][0] = -2;
  EXPECT_TRUE(Fails(Dispatch(rank, batch).Complete(), {"-2"}));
  return expertd_last_error()->sequence;
}

/// Joins one group for each power of two, just below it.
void CrossPowersOfTwo(Mode mode, const std::vector<int>& powers) {
  std::vector<GroupOptions> groups(powers.size(), {.ranks = 2});
  for (size_t i = 0; i < powers.size(); ++i) groups[i].first_sequence = (1ULL << powers[i]) - 3;
  size_t joins = 0;
  RunGroups(mode, groups, [&](Rank& rank) {
    CrossTheBoundary(rank);
    EXPECT_EQ(NextSequence(rank), (int64_t{1} << powers[joins++]) + 3);
  });
}

TEST_P(Operations, SequenceCrosses32Bits) { CrossPowersOfTwo(GetParam(), {32}); }

/// A flag grows by 256 for each step, or for every second one, so it gets there that much sooner.
TEST_P(Long, CountersCross16And31And32Bits) {
  CrossPowersOfTwo(GetParam(), {16, 31, 16 - 8, 31 - 8, 32 - 8, 16 - 7, 32 - 7, 47});
}

/// The doorbell counts its rings in 16 bits, while the kernel stays resident.
TEST_P(Long, MoreThan65536Pings) {
  const Mode mode = GetParam();
  if (!mode.doorbell() && mode.placement == EXPERTD_PLACEMENT_INLINE) {
    GTEST_SKIP() << "gRPC reaches the engine in either placement, so the other one covers this";
  }
  if (mode.staged) GTEST_SKIP() << "a ping has no memory to stage";
  RunGroups(mode, {{.ranks = 1, .park_after_us = 5'000'000}}, [](Rank& rank) {
    for (int ping = 0; ping < 66'000 && !rank.worker().overdue(); ++ping) {
      ASSERT_OK(rank.group().Ping(rank.launch()));
    }
    CrossTheBoundary(rank);
  });
}

}  // namespace
}  // namespace expertd::test
