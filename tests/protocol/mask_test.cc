// The policy `mask`, with the test in the place of the watchdog.

#include <gmock/gmock.h>

#include "kernels/host/commands.h"
#include "tests/protocol/trip.h"

namespace expertd::test {
namespace {

using reference::Batch;
using testing::HasSubstr;

constexpr int kRanks = 5;

using Nodes = std::vector<int>;

class Masks : public testing::TestWithParam<std::tuple<expertd_layout, Nodes, bool>> {
 protected:
  static Batch BatchOf(uint64_t seed, const std::vector<int>& tokens = std::vector(kRanks, 12)) {
    const expertd_layout layout = std::get<0>(GetParam());
    return reference::MakeBatch({layout, EXPERTD_FORMAT_CAST_FP8, 264, 10, 4, 20}, tokens,
                                reference::Routing::kUniform, seed);
  }

  void Mask(int lost) {
    StoreRelease(group_[lost].board().abort, static_cast<uint64_t>(Abort::kMasked));
    for (int rank = 0; rank < kRanks; ++rank)
      StoreRelease(group_[rank].board().gone[0], 1U << lost);
  }

  void AwaitNetwork() {
    for (int source = 0; group_[0].view().layout.relayed() && source < kRanks; ++source) {
      group_.network().AwaitDelivery(source);
    }
  }

  static std::vector<int> MissingFrom(const Command& command) {
    std::vector<int> ranks;
    for (int rank = 0; rank < kRanks; ++rank) {
      if (command.buffer<int32_t>(kMissing)[rank] != 0) ranks.push_back(rank);
    }
    return ranks;
  }

  /// A round trip on all ranks but `lost`, where each one's dispatch goes without sources(rank),
  /// and its combine without parts(rank).
  void GoOnWithout(int lost, const Batch& whole,
                   const std::function<std::vector<int>(int)>& sources,
                   const std::function<std::vector<int>(int)>& parts) {
    group_.OnEachRank([&](LocalRank& rank) {
      if (rank.rank() == lost) return;
      Batch batch = whole;
      for (const int source : sources(rank.rank())) batch.ids[source].clear();
      batch.missing_parts = parts(rank.rank());
      Trip trip(rank, batch, {.extras = true});
      trip.RunAndCheck();
      EXPECT_EQ(MissingFrom(trip.dispatch), sources(rank.rank())) << "on rank " << rank.rank();
      EXPECT_EQ(MissingFrom(trip.combine), batch.missing_parts) << "on rank " << rank.rank();
    });
  }

  void GoOnWithout(int lost, const Batch& whole) {
    const auto alone = [&](int) { return std::vector{lost}; };
    GoOnWithout(lost, whole, alone, alone);
  }

  LocalGroup group_{{.ranks = kRanks,
                     .grid = {3, 2, 2},
                     .nodes = std::get<1>(GetParam()),
                     .policy = Policy::kMask,
                     .high_throughput_only = std::get<2>(GetParam())}};
};

class MasksOnOneNode : public Masks {};
class MasksAcrossNodes : public Masks {};

TEST_P(Masks, TheOthersGoOnAndSayWhoIsMissing) {
  Mask(4);
  GoOnWithout(4, BatchOf(1));
  GoOnWithout(4, BatchOf(2, {20, 0, 3, 17, 20}));
  GoOnWithout(4, BatchOf(3, {1, 2, 1, 0, 1}));
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_THAT(std::span(group_[rank].view().control(rank).masked, kRanks),
                testing::ElementsAre(0, 0, 0, 0, 1));
  }
}

TEST_P(Masks, AReusedHandleFailsOnceASourceIsMissing) {
  const Batch batch = BatchOf(1);
  std::deque<Trip> trips;
  for (int rank = 0; rank < kRanks; ++rank) trips.emplace_back(group_[rank], batch);
  const auto dispatch = [&](int ranks, const testing::Matcher<std::string>& error) {
    group_.OnEachRank([&](LocalRank& rank) {
      if (rank.rank() >= ranks) return;
      rank.Run(trips[rank.rank()].dispatch);
      EXPECT_THAT(rank.TakeError(), error);
      trips[rank.rank()].dispatch.reuse_handle = 1;
    });
  };
  dispatch(kRanks, "");
  dispatch(kRanks, "");
  Mask(4);
  dispatch(4, HasSubstr("rank 4 is masked"));
  GoOnWithout(4, BatchOf(2));
}

TEST_P(MasksOnOneNode, RanksThatDifferOnTheLargestBatchStillCombine) {
  const Batch batch = BatchOf(1, {3, 5, 2, 4, 20});
  Trip late(group_[4], batch);
  group_[4].Run(InPhase(late.dispatch, Phase::kSend));
  // Its flag, or its opening, has not yet reached rank 0.
  LaneControl& lane = group_[0].view().control(0).lanes[0];
  lane.flags[0][4] = lane.openings[0][4] = 0;
  Mask(4);
  GoOnWithout(
      4, batch, [](int rank) { return rank == 0 ? std::vector{4} : std::vector<int>{}; },
      [](int) { return std::vector{4}; });
}

TEST_P(MasksOnOneNode, ASourceThatPostsAsItIsMaskedCountsWhollyOrNotAtAll) {
  Batch batch = BatchOf(1);
  Trip late(group_[4], batch);
  group_.OnEachRank([&](LocalRank& rank) {
    if (rank.rank() == 4) {
      Mask(4);
      std::this_thread::sleep_for(std::chrono::nanoseconds(kBoardIntervalNs));
      return rank.Run(InPhase(late.dispatch, Phase::kSend));
    }
    Batch seen = batch;
    Trip trip(rank, seen);
    rank.Run(trip.dispatch);
    EXPECT_EQ(rank.TakeError(), "");
    for (const int source : MissingFrom(trip.dispatch)) seen.ids[source].clear();
    EXPECT_EQ(trip.CheckDispatch(Trip::Unused::kAnything), absl::OkStatus());
  });
}

TEST_P(MasksAcrossNodes, ALostRankTakesNoRowsOfOthersWithIt) {
  // Under the policy `fail`, rank 2 would relay for rank 0, which does not know of the loss yet.
  Mask(2);
  group_.network().Cut(2);
  GoOnWithout(2, BatchOf(1));
  GoOnWithout(2, BatchOf(2));
}

TEST_P(Masks, ARankThatWakesUpGetsAnErrorAndNoRows) {
  const Batch batch = BatchOf(1);
  Trip late(group_[4], batch);
  group_[4].Run(InPhase(late.dispatch, Phase::kSend));
  group_.OnEachRank([&](LocalRank& rank) {
    if (rank.rank() == 4) return;
    Trip trip(rank, batch);
    rank.Run(trip.dispatch);
    EXPECT_EQ(trip.CheckDispatch(), absl::OkStatus());
  });
  // Once all that is sent to it is there, only the look at its board can stop it.
  AwaitNetwork();
  Mask(4);
  group_[4].Run(InPhase(late.dispatch, Phase::kReceive));
  EXPECT_THAT(group_[4].TakeError(), HasSubstr("rank 4 is masked"));
  for (int expert = 0; expert < 2; ++expert) {
    EXPECT_EQ(late.dispatch.buffer<int32_t>(kExpertCounts)[expert], 0);
  }
  GoOnWithout(4, BatchOf(2));
}

TEST_P(Masks, ARankThatIsMaskedInACombineGetsNan) {
  const Batch batch = BatchOf(1);
  std::deque<Trip> trips;
  for (int rank = 0; rank < kRanks; ++rank) trips.emplace_back(group_[rank], batch);
  group_.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].dispatch); });
  for (int rank = 0; rank < kRanks; ++rank)
    group_[rank].Run(InPhase(trips[rank].combine, Phase::kSend));
  AwaitNetwork();
  StoreRelease(group_[4].board().abort, static_cast<uint64_t>(Abort::kMasked));
  group_[4].Run(InPhase(trips[4].combine, Phase::kReceive));
  EXPECT_THAT(group_[4].TakeError(), HasSubstr("rank 4 is masked"));
  EXPECT_TRUE(std::ranges::all_of(
      std::span(trips[4].combine.buffer<reference::Bf16>(kOut), 12 * 264), reference::IsBf16Nan));
}

TEST_P(Masks, ABatchThatNeedsRoundsIsRefused) {
  Command command = Trip(group_[0], BatchOf(1)).dispatch;
  command.shape.max_tokens = 1 << 14;
  EXPECT_THAT(CheckCommand(group_[0].view(), command).message(),
              HasSubstr("under the policy mask, max_tokens must fit one slot"));
}

const auto kLayouts =
    testing::Values(EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT, EXPERTD_LAYOUT_EXPANDED);

INSTANTIATE_TEST_SUITE_P(Layouts, Masks,
                         testing::Combine(kLayouts, testing::Values(Nodes{5}, Nodes{2, 3}),
                                          testing::Bool()));
INSTANTIATE_TEST_SUITE_P(Layouts, MasksOnOneNode,
                         testing::Combine(kLayouts, testing::Values(Nodes{5}), testing::Bool()));
INSTANTIATE_TEST_SUITE_P(Layouts, MasksAcrossNodes,
                         testing::Combine(kLayouts, testing::Values(Nodes{2, 3}), testing::Bool()));

}  // namespace
}  // namespace expertd::test
