// One card hides what a remote access costs, so these tests count what crosses between ranks.

#include <gtest/gtest.h>

#include <set>

#include "tests/protocol/trip.h"

namespace expertd::test {
namespace {

constexpr int kRanks = 3;
constexpr int kHidden = 1024;

reference::Batch BatchOf(expertd_layout layout, int tokens) {
  return MakeBatch({layout, EXPERTD_FORMAT_CAST_FP8, kHidden, 12, 6, tokens},
                   std::vector(kRanks, tokens), reference::Routing::kUniform, 7);
}

/// Pairs of a token and another rank that has any of its experts.
int64_t RemoteVisits(const reference::Batch& batch) {
  int64_t visits = 0;
  for (int rank = 0; rank < kRanks; ++rank) {
    for (int token = 0; token < batch.tokens(rank); ++token) {
      std::set<int> ranks = {rank};
      for (const int id : batch.IdsOf(rank, token)) ranks.insert(batch.RankOf(id));
      visits += std::ssize(ranks) - 1;
    }
  }
  return visits;
}

class Crossings : public testing::Test {
 protected:
  void Prepare(const reference::Batch& batch, const TripOptions& options) {
    for (int rank = 0; rank < kRanks; ++rank) trips_.emplace_back(group_[rank], batch, options);
  }

  /// Runs a command on all ranks, and returns the bytes written and read across the links.
  std::pair<int64_t, int64_t> Cost(Command Trip::*command) {
    group_.OnEachRank([&](LocalRank& rank) { rank.Run(trips_[rank.rank()].*command); });
    std::pair<int64_t, int64_t> cost;
    for (int rank = 0; rank < kRanks; ++rank) {
      EXPECT_EQ(group_[rank].TakeError(), "");
      cost.first += group_[rank].traffic().written.exchange(0);
      cost.second += group_[rank].traffic().read.exchange(0);
    }
    return cost;
  }

  LocalGroup group_{{.ranks = kRanks, .grid = {2, 1, 1}, .timeout = absl::Seconds(20)}};
  std::deque<Trip> trips_;
};

TEST_F(Crossings, DecodePushesEachRowOnceToEachRankAndSumsBeforeItReturns) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_EXPERT, 32);
  Prepare(batch, {});
  EXPECT_EQ(Cost(&Trip::dispatch), std::pair(RemoteVisits(batch) * kHidden, int64_t{0}));
  EXPECT_EQ(Cost(&Trip::combine), std::pair(RemoteVisits(batch) * kHidden * 2, int64_t{0}));
}

TEST_F(Crossings, ALargeExpertBatchIsPulledOnceByEachRank) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_EXPERT, kMostPushedTokens + 1);
  Prepare(batch, {});
  EXPECT_EQ(Cost(&Trip::dispatch), std::pair(int64_t{0}, RemoteVisits(batch) * kHidden));
}

TEST_F(Crossings, PrefillPullsEachRowOnceAndPushesItBackOnce) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_TOKEN, 40);
  Prepare(batch, {});
  EXPECT_EQ(Cost(&Trip::dispatch), std::pair(int64_t{0}, RemoteVisits(batch) * kHidden));
  EXPECT_EQ(Cost(&Trip::combine), std::pair(RemoteVisits(batch) * kHidden * 2, int64_t{0}));
}

TEST_F(Crossings, RowsInTheWindowAreSummedInPlace) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_TOKEN, 40);
  Prepare(batch, {.in_window = true});
  Cost(&Trip::dispatch);
  EXPECT_EQ(Cost(&Trip::combine), std::pair(int64_t{0}, RemoteVisits(batch) * kHidden * 2));
}

// With one rank running at a time, a half that needed a second crossing would time out.
TEST_F(Crossings, ASplitDecodeCallHasOneDependentCrossing) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_EXPERT, 32);
  Prepare(batch, {});
  for (const auto command : {&Trip::dispatch, &Trip::combine}) {
    for (const Phase phase : {Phase::kSend, Phase::kReceive}) {
      for (int rank = 0; rank < kRanks; ++rank) {
        group_[rank].Run(InPhase(trips_[rank].*command, phase));
        ASSERT_EQ(group_[rank].TakeError(), "");
        EXPECT_EQ(group_[rank].traffic().read, 0);
      }
    }
  }
  for (const Trip& trip : trips_) {
    EXPECT_EQ(trip.CheckDispatch(), absl::OkStatus());
    EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
  }
}

}  // namespace
}  // namespace expertd::test
