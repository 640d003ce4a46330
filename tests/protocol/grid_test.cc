// Results do not depend on how many blocks, warps and lanes share the work.

#include <gtest/gtest.h>

#include "kernels/host/commands.h"
#include "tests/protocol/dice.h"

namespace expertd::test {
namespace {

using reference::MakeBatch;
using reference::Routing;

class RandomTrips : public testing::TestWithParam<int> {};

TEST_P(RandomTrips, EqualTheReference) {
  Dice dice(GetParam());
  const int ranks = dice.Between(1, 4);
  const bool rounds = GetParam() % 2 == 1;
  const bool masks = GetParam() % 4 == 2;
  LocalGroup group({.ranks = ranks,
                    .grid = {dice.Between(1, 5), dice.Between(1, 2), 1 << dice.Between(0, 2)},
                    .slot_bytes = rounds ? kMinSlotBytes : 1 << 20,
                    .heap_bytes = 32 << 20,
                    .first_sequence = (uint64_t{1} << dice.Between(8, 32)) - 2,
                    .policy = masks ? Policy::kMask : Policy::kFail,
                    .seed = dice.Bits(),
                    .high_throughput_only = GetParam() % 8 >= 4});
  for (int trip = 0; trip < 3; ++trip) {
    const expertd_shape shape = dice.Shape(dice.MaxTokens());
    const auto batch = dice.Batch(shape, ranks);
    const int layouts = shape.format == EXPERTD_FORMAT_CAST_FP8_POW2 ? 2 : 1;
    const TripOptions common{.weighted = dice.Flip(),
                             .extras = dice.Flip(),
                             .scale_layout = static_cast<ScaleLayout>(dice.Between(0, layouts))};
    const uint32_t choices = dice.Bits();
    group.OnEachRank([&](LocalRank& rank) {
      TripOptions options = common;
      options.in_window = (choices >> rank.rank() & 1) != 0;
      Trip(rank, batch, options).RunAndCheck(!rounds && (choices >> (8 + rank.rank()) & 1) != 0);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomTrips, testing::Range(0, 40));

// Where calls differ, so do the forms in which rows come back.
TEST(Grid, SumsFollowWhatEachSourceHasDone) {
  LocalGroup group({.ranks = 3, .grid = {5, 4, 1}, .high_throughput_only = true});
  const auto batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 520, 9, 5, 20},
                               {20, 3, 17}, Routing::kUniform, 4);
  for (const uint32_t split : {0b000, 0b010, 0b101, 0b111}) {
    group.OnEachRank([&](LocalRank& rank) {
      Trip(rank, batch, {.extras = true}).RunAndCheck((split >> rank.rank() & 1) != 0);
    });
  }
}

TEST(Grid, SpareBlocksShareThePlanOfLentRowsOverSeveralRounds) {
  LocalGroup group({.ranks = 2, .grid = {6, 1, 1}, .slot_bytes = kMinSlotBytes});
  const auto batch = MakeBatch({EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 8, 5, 2}, {2300, 700},
                               Routing::kRagged, 1);
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch, {.in_window = true}).RunAndCheck(); });
}

TEST(Grid, BlocksThatPlanLeaveTheRowsToTheOthers) {
  LocalGroup group({.ranks = 2, .grid = {8, 1, 2}, .high_throughput_only = true});
  const auto batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, 2880, 8, 3, 20},
                               {1, 20}, Routing::kUniform, 2);
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
}

TEST(Grid, ThePlanTakesSeveralTilesWhenOneRankHasAllExperts) {
  LocalGroup group({.ranks = 1, .grid = {1, 2, 1}, .high_throughput_only = true});
  const auto batch =
      MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 8, kMaxExperts, kMaxTopk, 70}, {70},
                Routing::kSkewed, 3);
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
}

}  // namespace
}  // namespace expertd::test
