// Results do not depend on how many blocks, warps and lanes share the work.

#include <gtest/gtest.h>

#include <random>

#include "kernels/host/commands.h"
#include "tests/protocol/trip.h"

namespace expertd::test {
namespace {

using reference::MakeBatch;
using reference::Routing;

class RandomTrips : public testing::TestWithParam<int> {};

TEST_P(RandomTrips, EqualTheReference) {
  std::mt19937 random(GetParam());
  const auto between = [&](int low, int high) {
    return low + static_cast<int>(random() % (high - low + 1));
  };
  const int ranks = between(1, 4);
  const bool rounds = GetParam() % 2 == 1;
  LocalGroup group({.ranks = ranks,
                    .grid = {between(1, 5), between(1, 2), between(1, 3)},
                    .slot_bytes = rounds ? kMinSlotBytes : 1 << 20,
                    .heap_bytes = 32 << 20,
                    .first_sequence = (uint64_t{1} << between(8, 32)) - 2});
  for (int trip = 0; trip < 3; ++trip) {
    const int most = between(0, 1) == 0 ? between(1, kMostUnsummedTokens) : between(17, 48);
    const expertd_shape shape{static_cast<expertd_layout>(between(0, 1)),
                              static_cast<expertd_format>(between(0, 3)),
                              8 * between(1, 160),
                              between(1, 24),
                              between(1, 6),
                              most};
    std::vector<int> tokens(ranks);
    for (int& count : tokens) count = between(0, 3) == 0 ? most : between(0, most);
    const auto batch = MakeBatch(shape, tokens, static_cast<Routing>(between(0, 3)), random());
    const int layouts = shape.format == EXPERTD_FORMAT_CAST_FP8_POW2 ? 2 : 1;
    const TripOptions common{.weighted = between(0, 1) == 0,
                             .extras = between(0, 1) == 0,
                             .scale_layout = static_cast<ScaleLayout>(between(0, layouts))};
    const uint32_t choices = random();
    group.OnEachRank([&](LocalRank& rank) {
      TripOptions options = common;
      options.in_window = (choices >> rank.rank() & 1) != 0;
      Trip(rank, batch, options).RunAndCheck(!rounds && (choices >> (8 + rank.rank()) & 1) != 0);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomTrips, testing::Range(0, 24));

TEST(Grid, SpareBlocksShareThePlanOfLentRowsOverSeveralRounds) {
  LocalGroup group({.ranks = 2, .grid = {6, 1, 1}, .slot_bytes = kMinSlotBytes});
  const auto batch = MakeBatch({EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 8, 5, 2}, {2300, 700},
                               Routing::kRagged, 1);
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch, {.in_window = true}).RunAndCheck(); });
}

TEST(Grid, BlocksThatPlanLeaveTheRowsToTheOthers) {
  LocalGroup group({.ranks = 2, .grid = {8, 1, 2}});
  const auto batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, 2880, 8, 3, 20},
                               {1, 20}, Routing::kUniform, 2);
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
}

TEST(Grid, ThePlanTakesSeveralTilesWhenOneRankHasAllExperts) {
  LocalGroup group({.ranks = 1, .grid = {1, 2, 1}});
  const auto batch =
      MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 8, kMaxExperts, kMaxTopk, 70}, {70},
                Routing::kSkewed, 3);
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
}

}  // namespace
}  // namespace expertd::test
