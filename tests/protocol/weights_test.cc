// A combine whose ids are not those of its dispatch, on every way that rows and weights take.

#include <gmock/gmock.h>

#include "tests/protocol/trip.h"

namespace expertd::test {
namespace {

using reference::Batch;
using Nodes = std::vector<int>;

class GivenIdsTest : public testing::TestWithParam<std::tuple<Nodes, Policy, bool>> {
 protected:
  /// The ranks sum early if any has more than kMaxUnsummedTokens.
  Batch BatchOf(int most, expertd_sum sum = EXPERTD_SUM_BIASES_LAST) {
    Batch batch = reference::MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 16, 8, 4, 20},
                                       {most, 3, 0, 5}, reference::Routing::kUniform, most);
    if (std::get<1>(GetParam()) == Policy::kFail) batch.node_starts = group_.node_starts();
    batch.left_out = {1, 4, 5};
    batch.sum = sum;
    return batch;
  }

  LocalGroup group_{{.ranks = 4,
                     .grid = {2, 1, 2},
                     .nodes = std::get<0>(GetParam()),
                     .policy = std::get<1>(GetParam()),
                     .high_throughput_only = std::get<2>(GetParam())}};
};

TEST_P(GivenIdsTest, RowsThatAreLeftOutNeverCount) {
  for (const Batch& batch : {BatchOf(4), BatchOf(20), BatchOf(18, EXPERTD_SUM_ROUND_ONCE)}) {
    for (const int splitting : {0, 1, 4}) {
      group_.OnEachRank([&](LocalRank& rank) {
        Trip(rank, batch, {.weighted = splitting != 1}).RunAndCheck(rank.rank() < splitting);
      });
    }
  }
}

TEST_P(GivenIdsTest, AnIdThatWasNotDispatchedFailsItsOwnRankOnce) {
  Batch batch = BatchOf(20);
  std::ranges::copy(std::array{0, 2, 3, 7}, &batch.ids[1][2 * 4]);
  group_.OnEachRank([&](LocalRank& rank) {
    Trip trip(rank, batch);
    if (rank.rank() == 1) trip.combine.buffer<int32_t>(kIds)[2 * 4 + 1] = 6;
    rank.Run(trip.dispatch);
    rank.Run(InPhase(trip.combine, Phase::kSend));
    EXPECT_EQ(rank.TakeError(), "");
    rank.Run(InPhase(trip.combine, Phase::kReceive));
    if (rank.rank() == 1) {
      EXPECT_THAT(rank.TakeError(),
                  testing::HasSubstr("token 2 of rank 1 has the expert id 6, to"));
    } else {
      EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
    }
    Trip(rank, batch).RunAndCheck();
  });
}

INSTANTIATE_TEST_SUITE_P(Groups, GivenIdsTest,
                         testing::Combine(testing::Values(Nodes{4}, Nodes{2, 2}),
                                          testing::Values(Policy::kFail, Policy::kMask),
                                          testing::Bool()));

}  // namespace
}  // namespace expertd::test
