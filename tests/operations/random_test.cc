// Seeded random shapes, routings and options, on groups of several sizes.
#include "tests/operations/random.h"
#include "reference/hash.h"
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

/// All ranks draw the same batch, and each its own options. --gtest_random_seed gives other ones.
void RandomTrips(Rank& rank, int trips) {
  for (int trip = 0; trip < trips && !rank.worker().overdue(); ++trip) {
    const auto seed = static_cast<uint32_t>(
        reference::Hash({GTEST_FLAG_GET(random_seed), rank.ranks(), trips, trip}));
    Dice shared(seed);
    Dice own(reference::Hash({seed, rank.id()}));
    const Batch batch = RandomBatch(shared, rank, 4 << 20);
    const Options options = RandomOptions(shared, own, rank, batch, shared.Below(kLanes));
    EXPECT_TRUE(RoundTrip(rank, batch, options)) << "trip " << trip;
  }
}

void RunRandomTrips(Mode mode, GroupOptions group, int trips) {
  group.slot_bytes = 256 << 10;
  RunGroups(mode, {group}, [trips](Rank& rank) { RandomTrips(rank, trips); });
}

TEST_P(Operations, RandomOnOneRank) { RunRandomTrips(GetParam(), {.ranks = 1, .sms = 4}, 40); }

TEST_P(Operations, RandomOnSixRanks) { RunRandomTrips(GetParam(), {.ranks = 6}, 24); }

TEST_P(Long, RandomOnThreeRanks) { RunRandomTrips(GetParam(), {.ranks = 3, .sms = 3}, 300); }

TEST_P(ManyRanks, RandomOn24Ranks) {
  RunRandomTrips(GetParam(), {.ranks = 24, .sms = 1, .timeout = absl::Minutes(1)}, 12);
}

// On the CPU alone: an MPS server takes no more than 48 clients.
TEST(MostRanks, cpu_inline_doorbell) {
  const GroupOptions group = {
      .ranks = kMaxNodeRanks, .sms = 1, .slot_bytes = kMinSlotBytes, .timeout = absl::Minutes(2)};
  RunGroups({EXPERTD_BACKEND_CPU, EXPERTD_PLACEMENT_INLINE, EXPERTD_ENTRY_DOORBELL}, {group},
            [](Rank& rank) {
              for (const expertd_layout layout : kLayouts) {
                const expertd_shape shape = {layout, EXPERTD_FORMAT_CAST_FP8, 136, 200, kMaxTopk};
                EXPECT_TRUE(RoundTrip(rank, BatchOf(shape, UpTo(rank, 20), Routing::kRagged)));
              }
            });
}

}  // namespace
}  // namespace expertd::test
