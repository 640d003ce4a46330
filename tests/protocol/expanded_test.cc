// The expanded layout, the further formats and the orders of sums, on grids of any shape: on one
// node, across nodes, and under the policy `mask`.

#include <gtest/gtest.h>

#include <numeric>

#include "tests/protocol/dice.h"

namespace expertd::test {
namespace {

using reference::Batch;
using reference::Routing;

enum Kind { kOneNode, kNodes, kMasking };

class RandomPacking : public testing::TestWithParam<int> {
 protected:
  Batch RandomBatch(int ranks, int trip) {
    const expertd_shape shape{
        trip < 2 ? EXPERTD_LAYOUT_EXPANDED : static_cast<expertd_layout>(dice_.Between(0, 1)),
        static_cast<expertd_format>(dice_.Flip() ? dice_.Between(0, 3) : dice_.Between(4, 5)),
        16 * dice_.Between(1, 60),
        dice_.Between(1, 24),
        dice_.Between(1, 6),
        dice_.MaxTokens(),
        dice_.Between(0, 3)};
    Batch batch = dice_.Batch(shape, ranks);
    batch.alignment = dice_.Between(0, 9);
    batch.sum = static_cast<expertd_sum>(dice_.Between(0, 2));
    return batch;
  }

  Dice dice_{GetParam()};
};

TEST_P(RandomPacking, EqualsTheReference) {
  const auto kind = static_cast<Kind>(GetParam() % 3);
  const bool rounds = kind != kMasking && GetParam() % 2 == 1;
  std::vector<int> nodes(kind == kOneNode ? 1 : dice_.Between(kind == kNodes ? 2 : 1, 3));
  for (int& size : nodes) size = dice_.Between(1, kind == kOneNode ? 4 : 3);
  const int ranks = std::accumulate(nodes.begin(), nodes.end(), 0);
  LocalGroup group({.ranks = ranks,
                    .grid = {dice_.Between(1, 3), dice_.Between(1, 2), dice_.Between(1, 2)},
                    .slot_bytes = rounds ? kMinSlotBytes : 1 << 20,
                    .nodes = nodes,
                    .policy = kind == kMasking ? Policy::kMask : Policy::kFail,
                    .seed = dice_.Bits(),
                    .high_throughput_only = GetParam() >= 24});
  for (int trip = 0; trip < 3; ++trip) {
    Batch batch = RandomBatch(ranks, trip);
    if (kind == kNodes) batch.node_starts = group.node_starts();
    const TripOptions options{
        .weighted = dice_.Flip(),
        .extras = dice_.Between(0, 2) != 0,
        .scale_layout = std::array{ScaleLayout::kByRow, ScaleLayout::kByColumn,
                                   ScaleLayout::kTiled}[dice_.Between(0, 2)],
        .padding = static_cast<Padding>(dice_.Between(0, 2))};
    const uint32_t split = rounds || dice_.Flip() ? 0 : dice_.Bits();
    group.OnEachRank([&](LocalRank& rank) {
      Trip(rank, batch, options).RunAndCheck((split >> rank.rank() & 1) != 0);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomPacking, testing::Range(0, 36));

TEST(Expanded, SpareBlocksShareThePlanOfLentRows) {
  LocalGroup group({.ranks = 2, .grid = {6, 1, 1}, .slot_bytes = kMinSlotBytes});
  Batch batch = reference::MakeBatch({EXPERTD_LAYOUT_EXPANDED, EXPERTD_FORMAT_BF16, 8, 5, 2},
                                     {2300, 700}, Routing::kRagged, 1);
  batch.alignment = 128;
  group.OnEachRank([&](LocalRank& rank) {
    Trip(rank, batch, {.in_window = true, .padding = Padding::kZero}).RunAndCheck();
  });
}

TEST(Expanded, OneRankPacksTheMostExperts) {
  LocalGroup group({.ranks = 1, .grid = {2, 2, 1}});
  Batch batch =
      reference::MakeBatch({EXPERTD_LAYOUT_EXPANDED, EXPERTD_FORMAT_BF16, 8, kMaxExperts, kMaxTopk},
                           {70}, Routing::kSkewed, 3);
  batch.alignment = 3;
  group.OnEachRank(
      [&](LocalRank& rank) { Trip(rank, batch, {.padding = Padding::kZeroAll}).RunAndCheck(); });
}

TEST(Expanded, AReusedHandleZeroesThePaddingAcrossNodes) {
  LocalGroup group({.ranks = 4, .slot_bytes = 2 << 20, .nodes = {2, 2}});
  Batch first = reference::MakeBatch({EXPERTD_LAYOUT_EXPANDED, EXPERTD_FORMAT_BF16, 8192, 8, 3},
                                     {70, 3, 0, 45}, Routing::kRagged, 1);
  first.alignment = 16;
  first.node_starts = group.node_starts();
  Batch second = first;
  second.seed = 2;
  group.OnEachRank([&](LocalRank& rank) {
    const Trip routed(rank, first);
    rank.Run(routed.dispatch);
    Trip again(rank, second, {.padding = Padding::kZero});
    again.dispatch.reuse_handle = 1;
    again.dispatch.buffers[kHandle] = again.combine.buffers[kHandle] =
        routed.dispatch.buffers[kHandle];
    again.RunAndCheck();
  });
}

}  // namespace
}  // namespace expertd::test
