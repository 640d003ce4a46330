// One GPU hides what a remote access costs, so these tests count what crosses between
// ranks.

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "tests/protocol/trip.h"

namespace expertd::test {
namespace {

constexpr int kFewRanks = 3;
constexpr int kHidden = 1024;

reference::Batch BatchOf(expertd_layout layout, int tokens) {
  return MakeBatch({layout, EXPERTD_FORMAT_CAST_FP8, kHidden, 12, 6, tokens},
                   std::vector(kFewRanks, tokens), reference::Routing::kUniform, 7);
}

/// Pairs of a token and another rank that has any of its experts.
int64_t RemoteVisits(const reference::Batch& batch) {
  int64_t visits = 0;
  for (int rank = 0; rank < kFewRanks; ++rank) {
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
  explicit Crossings(bool high_throughput_only = false)
      : group_({.ranks = kFewRanks,
                .grid = {2, 2, 1},
                .timeout = absl::Seconds(20),
                .high_throughput_only = high_throughput_only}) {}

  void Prepare(const reference::Batch& batch, const TripOptions& options) {
    trips_.clear();
    for (int rank = 0; rank < kFewRanks; ++rank) trips_.emplace_back(group_[rank], batch, options);
  }

  /// Runs a command on all ranks, and returns the bytes written and read across the links.
  std::pair<int64_t, int64_t> Cost(Command Trip::*command) {
    group_.OnEachRank([&](LocalRank& rank) { rank.Run(trips_[rank.rank()].*command); });
    std::pair<int64_t, int64_t> cost;
    for (int rank = 0; rank < kFewRanks; ++rank) {
      EXPECT_EQ(group_[rank].TakeError(), "");
      cost.first += group_[rank].traffic().written.exchange(0);
      cost.second += group_[rank].traffic().read.exchange(0);
    }
    return cost;
  }

  LocalGroup group_;
  std::deque<Trip> trips_;
};

class BulkCrossings : public Crossings {
 protected:
  BulkCrossings() : Crossings(true) {}
};

TEST_F(Crossings, DecodePushesEachRowOnceToEachRankAndSumsBeforeItReturns) {
  constexpr int kScaleBytes = kHidden / kScaleBlock * sizeof(float);
  for (const auto layout : {EXPERTD_LAYOUT_EXPERT, EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPANDED}) {
    const auto batch = BatchOf(layout, 32);
    Prepare(batch, {});
    EXPECT_EQ(Cost(&Trip::dispatch),
              std::pair(RemoteVisits(batch) * (kHidden + kScaleBytes), int64_t{0}));
    EXPECT_EQ(Cost(&Trip::combine), std::pair(RemoteVisits(batch) * kHidden * 2, int64_t{0}));
    EXPECT_EQ(group_[0].traffic().announced, 0);
  }
}

TEST_F(Crossings, TheLastRankToSendSumsEarlyAndTheFirstDoesNotWait) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_EXPERT, 32);
  Prepare(batch, {});
  Cost(&Trip::dispatch);
  for (int rank = 0; rank < kFewRanks; ++rank)
    group_[rank].Run(InPhase(trips_[rank].combine, Phase::kSend));
  const auto rows_for_others = [&](int rank, bool summed) {
    int64_t rows = 0;
    for (int owner = 0; owner < kFewRanks; ++owner) {
      for (int token = 0; token < batch.tokens(owner) && owner != rank; ++token) {
        const auto here = std::ranges::count_if(batch.IdsOf(owner, token),
                                                [&](int id) { return batch.RankOf(id) == rank; });
        rows += summed ? std::min<int64_t>(here, 1) : here;
      }
    }
    return rows;
  };
  EXPECT_EQ(group_[0].traffic().written, rows_for_others(0, false) * kHidden * 2);
  EXPECT_EQ(group_[2].traffic().written, rows_for_others(2, true) * kHidden * 2);
}

TEST_F(BulkCrossings, ALargeExpertBatchIsPulledOnceByEachRank) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_EXPERT, kMaxPushedTokens + 1);
  Prepare(batch, {});
  EXPECT_EQ(Cost(&Trip::dispatch), std::pair(int64_t{0}, RemoteVisits(batch) * kHidden));
}

TEST_F(BulkCrossings, PrefillPullsEachRowOnceAndPushesItBackOnce) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_TOKEN, 40);
  Prepare(batch, {});
  EXPECT_EQ(Cost(&Trip::dispatch), std::pair(int64_t{0}, RemoteVisits(batch) * kHidden));
  EXPECT_EQ(Cost(&Trip::combine), std::pair(RemoteVisits(batch) * kHidden * 2, int64_t{0}));
}

TEST_F(BulkCrossings, RowsInTheWindowAreSummedInPlace) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_TOKEN, 40);
  Prepare(batch, {.in_window = true});
  Cost(&Trip::dispatch);
  EXPECT_EQ(Cost(&Trip::combine), std::pair(int64_t{0}, RemoteVisits(batch) * kHidden * 2));
}

TEST_F(BulkCrossings, ADispatchWritesEachFlagOnceAndHasSeveralShortRowsInFlight) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_TOKEN, 40);
  Prepare(batch, {});
  Cost(&Trip::dispatch);
  for (int rank = 0; rank < kFewRanks; ++rank) {
    EXPECT_EQ(group_[rank].traffic().announced, kFewRanks - 1);
    EXPECT_EQ(group_[rank].traffic().max_fetched, kMaxRowsInFlight);
    EXPECT_EQ(trips_[rank].CheckDispatch(), absl::OkStatus());
  }
}

// The link is slow beside the sums, as NVLink is. Without overlap no sum would precede the last
// row.
TEST_F(BulkCrossings, ACombineSumsWhileItsLinkIsBusy) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_TOKEN, 128);
  Prepare(batch, {});
  Cost(&Trip::dispatch);
  for (int rank = 0; rank < kFewRanks; ++rank)
    group_[rank].traffic().link_delay = std::chrono::milliseconds(1);
  Cost(&Trip::combine);
  int64_t most = 0;
  for (int rank = 0; rank < kFewRanks; ++rank) {
    EXPECT_EQ(trips_[rank].CheckCombine(), absl::OkStatus());
    most = std::max<int64_t>(most, group_[rank].traffic().summed_while_sending);
  }
  // The slowest rank sets the time, and has always heard from the others.
  EXPECT_GE(most, 128 * kHidden * 2 / 2);
}

// With one rank running at a time, a half that needed a second crossing would time out.
TEST_F(Crossings, ASplitDecodeCallHasOneDependentCrossing) {
  const auto batch = BatchOf(EXPERTD_LAYOUT_EXPERT, 32);
  Prepare(batch, {});
  for (const auto command : {&Trip::dispatch, &Trip::combine}) {
    for (const Phase phase : {Phase::kSend, Phase::kReceive}) {
      for (int rank = 0; rank < kFewRanks; ++rank) {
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
