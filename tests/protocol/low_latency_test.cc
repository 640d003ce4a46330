// What is particular to the low-latency protocol: its choice, its marks, and steps that go wrong
// halfway. The other files run their cases on both protocols.

#include <gmock/gmock.h>

#include "kernels/host/commands.h"
#include "tests/protocol/dice.h"
#include "tests/protocol/inboxes.h"

namespace expertd::test {
namespace {

using reference::Batch;
using reference::MakeBatch;
using reference::Routing;
using testing::HasSubstr;

TEST(LowLatency, TheChoiceRestsOnWhatAllRanksGiveAlike) {
  const WindowLayout node{.ranks = 8, .slot_bytes = 512 << 20};
  const Command decode{.op = Op::kDispatch,
                       .shape = {Layout::kExpert, Format::kCastFp8, 7168, 256, 8, 128},
                       .tokens = 1};
  const auto chooses = [&](auto change) {
    View view{.window_bytes = node.bytes(), .layout = node};
    Command command = decode;
    change(view.layout, command);
    return Geometry::For(view, command).low_latency;
  };
  using Window = WindowLayout;
  EXPECT_TRUE(chooses([](Window&, Command&) {}));
  EXPECT_TRUE(chooses([](Window&, Command& c) { c.op = Op::kCombine; }));
  EXPECT_TRUE(chooses([](Window&, Command& c) { c.tokens = 128; }));
  EXPECT_TRUE(chooses([](Window&, Command& c) { c.phase = Phase::kSend; }));
  EXPECT_TRUE(chooses([](Window& w, Command&) { w.policy = Policy::kMask; }));
  EXPECT_TRUE(chooses([](Window& w, Command&) { w.ranks = kMaxNodeRanks; }));
  for (const Layout layout : {Layout::kExpert, Layout::kToken, Layout::kExpanded}) {
    const int most = layout == Layout::kExpert ? kMaxLowLatencyTokens : kMaxLowLatencyPackedTokens;
    for (const int tokens : {0, 1, most, most + 1}) {
      EXPECT_EQ(chooses([&](Window&, Command& c) {
                  c.shape.layout = layout;
                  c.shape.max_tokens = tokens;
                }),
                tokens == 1 || tokens == most);
    }
  }
  EXPECT_FALSE(chooses([](Window& w, Command&) { w.high_throughput_only = true; }));
  EXPECT_FALSE(chooses([](Window& w, Command&) { w.slot_bytes = 512 << 10; }));
  EXPECT_FALSE(chooses([](Window&, Command& c) { c.op = Op::kCount; }));
  EXPECT_FALSE(chooses([](Window&, Command& c) { c.reuse_handle = 1; }));
  EXPECT_FALSE(chooses([](Window&, Command& c) { c.shape.format = Format::kCastNvfp4; }));
}

TEST(LowLatency, EveryStepLeavesTheInboxesEmpty) {
  Dice dice(5);
  LocalGroup group({.ranks = 3, .grid = {3, 2, 2}, .slot_bytes = 512 << 10});
  for (int trip = 0; trip < 8; ++trip) {
    const Batch batch = dice.Batch(dice.Shape(dice.MaxTokens()), 3);
    const uint32_t split = dice.Bits();
    group.OnEachRank(
        [&](LocalRank& rank) { Trip(rank, batch).RunAndCheck((split >> rank.rank() & 1) != 0); });
    ExpectEmptyInboxes(group);
  }
}

TEST(LowLatency, MoreRanksThanBlocksAndMoreTokensThanATile) {
  LocalGroup group({.ranks = 5, .grid = {2, 2, 1}, .slot_bytes = 2 << 20});
  for (const auto layout : {EXPERTD_LAYOUT_EXPERT, EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPANDED}) {
    const Batch batch = MakeBatch({layout, EXPERTD_FORMAT_BF16, 8, 4, 3, 300},
                                  {300, 129, 128, 0, 1}, Routing::kRagged, 2);
    group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
  }
  ExpectEmptyInboxes(group);
}

TEST(LowLatency, BlocksWithTasksOfTheirOwnLeaveTheRowsToTheOthers) {
  LocalGroup group({.ranks = 2, .grid = {18, 1, 1}});
  const Batch batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, 2880, 8, 3, 20},
                                {1, 20}, Routing::kUniform, 2);
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(rank.rank() == 0); });
}

TEST(LowLatency, ABatchBeyondTheInboxGoesBehindAFlag) {
  LocalGroup group({.ranks = 2, .grid = {2, 1, 1}, .slot_bytes = 6 << 20});
  for (const auto layout : {EXPERTD_LAYOUT_EXPERT, EXPERTD_LAYOUT_TOKEN}) {
    const Batch batch =
        MakeBatch({layout, EXPERTD_FORMAT_BF16, 16384, 4, 2, 70}, {70, 2}, Routing::kUniform, 3);
    group[0].traffic().announced = 0;
    group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(rank.rank() == 1); });
    EXPECT_EQ(group[0].traffic().announced, 2);
  }
  ExpectEmptyInboxes(group);
}

class LowLatencyUnder : public testing::TestWithParam<Policy> {};

TEST_P(LowLatencyUnder, NoPayloadPassesForAnEmptyPlace) {
  constexpr int kTokens = 2;
  constexpr int kWords = 128;
  LocalGroup group({.ranks = 2, .grid = {2, 1, 2}, .policy = GetParam()});
  // Both tokens of both ranks go to rank 0 alone.
  const Batch batch =
      MakeBatch({EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 2 * kWords, 2, 1, kTokens},
                {kTokens, kTokens}, Routing::kSame, 1);
  const auto round_trip = [&](auto word) {
    group.OnEachRank([&](LocalRank& rank) {
      const Trip trip(rank, batch, {.weighted = false});
      for (int i = 0; i < kTokens * kWords; ++i) trip.dispatch.buffer<uint32_t>(kX)[i] = word(i);
      rank.Run(trip.dispatch);
      for (int i = 0; i < 2 * kTokens * kWords && rank.rank() == 0; ++i) {
        EXPECT_EQ(trip.dispatch.buffer<uint32_t>(kOut)[i], word(i % (kTokens * kWords)));
        trip.combine.buffer<uint32_t>(kX)[i] = word(i % (kTokens * kWords));
      }
      rank.Run(trip.combine);
      EXPECT_EQ(rank.TakeError(), "");
      for (int i = 0; i < 2 * kTokens * kWords; ++i) {
        const auto sent = static_cast<reference::Bf16>(word(i / 2) >> i % 2 * 16);
        const reference::Bf16 sum = trip.combine.buffer<reference::Bf16>(kOut)[i];
        EXPECT_TRUE(reference::IsBf16Nan(sent) ? reference::IsBf16Nan(sum) : sum == sent) << i;
      }
    });
    ExpectEmptyInboxes(group);
  };
  for (const uint32_t same : {0U, 1U, ~0U, low_latency::kMarkKey})
    round_trip([&](int) { return same; });
  round_trip([](int i) { return i % 4 == 0 ? low_latency::kMarkKey : i % 8 / 4; });
  // Every NaN, and both infinities, in each half of a word.
  round_trip([](uint32_t i) { return (0x7f80 | i % 128 | i / 128 << 15) * 0x10001; });
}

INSTANTIATE_TEST_SUITE_P(Policies, LowLatencyUnder, testing::Values(Policy::kFail, Policy::kMask));

TEST(LowLatency, RanksThatChooseDifferentProtocolsHearWhyAndStayInStep) {
  LocalGroup group({.ranks = 3});
  const Batch batch = MakeBatch({EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 64, 6, 3, 20},
                                {20, 5, 9}, Routing::kUniform, 4);
  for (const bool split : {false, true}) {
    group.OnEachRank([&](LocalRank& rank) {
      Trip trip(rank, batch);
      if (rank.rank() == 1) trip.dispatch.shape.max_tokens = kMaxLowLatencyPackedTokens + 1;
      if (split) rank.Run(InPhase(trip.dispatch, Phase::kSend));
      rank.Run(InPhase(trip.dispatch, split ? Phase::kReceive : Phase::kBoth));
      EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree: max_tokens"));
    });
    ExpectEmptyInboxes(group);
    group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
  }
}

TEST(LowLatency, RanksThatDisagreeOnTheShapeLeaveNoUnitBehind) {
  LocalGroup group({.ranks = 3});
  const auto batch_of = [](int hidden, int experts, int topk) {
    return MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, hidden, experts, topk, 12},
                     {12, 12, 12}, Routing::kUniform, 4);
  };
  const Batch usual = batch_of(512, 6, 3);
  for (const Batch& other : {batch_of(1024, 6, 3), batch_of(512, 48, 3), batch_of(512, 6, 2)}) {
    group.OnEachRank([&](LocalRank& rank) {
      rank.Run(Trip(rank, rank.rank() == 2 ? other : usual).dispatch);
      EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree"));
    });
    ExpectEmptyInboxes(group);
    group.OnEachRank([&](LocalRank& rank) { Trip(rank, usual).RunAndCheck(); });
  }
}

TEST(LowLatency, ASplitDispatchAndOneWithoutWeightsDisagreeInOrder) {
  LocalGroup group({.ranks = 2});
  for (const int tokens : {3, 0}) {
    const Batch batch = MakeBatch({EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 64, 2, 2, 4},
                                  {tokens, 4}, Routing::kUniform, 4);
    group.OnEachRank([&](LocalRank& rank) {
      Command dispatch = Trip(rank, batch).dispatch;
      const bool splits = rank.rank() == 0;
      if (!splits) dispatch.buffers[kWeights] = 0;
      // A rank without tokens shows only in its receive half that it wants weights.
      if (!splits || tokens != 0) dispatch.buffers[kOutWeights] = 0;
      if (splits) rank.Run(InPhase(dispatch, Phase::kSend));
      rank.Run(InPhase(dispatch, splits ? Phase::kReceive : Phase::kBoth));
      EXPECT_EQ(rank.TakeError().find("ranks disagree") != std::string::npos,
                splits || tokens != 0);
      Trip(rank, batch).RunAndCheck();
    });
  }
}

TEST(LowLatency, TheBoardShowsTheLastOperation) {
  LocalGroup group({.ranks = 1, .first_sequence = 40});
  const Batch batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 8, 2, 1, 4}, {4},
                                Routing::kUniform, 4);
  Trip(group[0], batch).RunAndCheck(true);
  EXPECT_EQ(group[0].board().lanes[0].posted, PackProgress(Op::kCombine, 41));
}

TEST(LowLatency, ARankThatGivesUpOnWeightsRaisesNoFlagOverRowsThatItLacks) {
  LocalGroup group({.ranks = 2, .policy = Policy::kMask});
  const Batch batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 64, 4, 3, 8}, {8, 8},
                                Routing::kUniform, 4);
  Batch without = batch;
  without.missing_parts = {1};
  std::array trips = {Trip(group[0], without), Trip(group[1], batch)};
  group.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].dispatch); });
  StoreRelease(group[1].board().abort, static_cast<uint64_t>(Abort::kMasked));
  trips[1].combine.in_place = 1;  // Its rows then go behind a flag.
  group[1].Run(trips[1].combine);
  EXPECT_THAT(group[1].TakeError(), HasSubstr("rank 1 is masked"));
  StoreRelease(group[0].board().gone[0], 1U << 1);
  group[0].Run(trips[0].combine);
  EXPECT_EQ(trips[0].combine.buffer<int32_t>(kMissing)[1], 1);
  EXPECT_EQ(trips[0].CheckCombine(), absl::OkStatus());
}

/// Rank 1 of 3 sends its half of a step, of which one unit never reaches rank 0, and dies.
class DeathHalfway : public testing::TestWithParam<expertd_layout> {
 protected:
  void LoseAUnitAndMask(const Command& command, int parity) {
    group_[1].Run(InPhase(command, Phase::kSend));
    const std::span<Unit> units = MarkedPart(group_[0].view(), parity, 1);
    const auto last = std::find_if(units.rbegin(), units.rend(),
                                   [](const Unit& unit) { return unit.words[0] != 0; });
    ASSERT_NE(last, units.rend());
    *last = {};
    StoreRelease(group_[1].board().abort, static_cast<uint64_t>(Abort::kMasked));
    for (const int rank : {0, 2}) StoreRelease(group_[rank].board().gone[0], 1U << 1);
  }

  void GoOnWithoutIt() {
    Batch next = batch_;
    next.seed += 1;
    next.ids[1].clear();
    next.missing_parts = {1};
    group_.OnEachRank([&](LocalRank& rank) {
      if (rank.rank() != 1) Trip(rank, next).RunAndCheck();
    });
    for (const int pair : {0, 2, 6, 8}) ExpectEmptyInbox(group_[pair / 3], pair % 3);
  }

  LocalGroup group_{{.ranks = 3, .grid = {3, 2, 2}, .policy = Policy::kMask}};
  const Batch batch_ = MakeBatch({GetParam(), EXPERTD_FORMAT_CAST_FP8, 1032, 9, 4, 20}, {12, 20, 7},
                                 Routing::kUniform, 6);
};

TEST_P(DeathHalfway, ADispatchCountsTheSourceWhollyOrNotAtAll) {
  LoseAUnitAndMask(Trip(group_[1], batch_).dispatch, 0);
  group_.OnEachRank([&](LocalRank& rank) {
    if (rank.rank() == 1) return;
    // Until the loss is known, the outputs must have room for the source.
    const int capacity = Trip(rank, batch_).dispatch.capacity;
    Batch seen = batch_;
    if (rank.rank() == 0) seen.ids[1].clear();
    const Trip trip(rank, seen, {.least_capacity = capacity});
    rank.Run(trip.dispatch);
    EXPECT_EQ(rank.TakeError(), "");
    EXPECT_EQ(trip.dispatch.buffer<int32_t>(kMissing)[1], rank.rank() == 0 ? 1 : 0);
    EXPECT_EQ(trip.CheckDispatch(Trip::Unused::kAnything), absl::OkStatus());
  });
  GoOnWithoutIt();
}

TEST_P(DeathHalfway, ACombineCountsTheSourceWhollyOrNotAtAll) {
  Batch without = batch_;
  without.missing_parts = {1};
  std::deque<Trip> trips;
  for (int rank = 0; rank < 3; ++rank)
    trips.emplace_back(group_[rank], rank == 0 ? without : batch_, TripOptions{.extras = true});
  group_.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].dispatch); });
  // A replay must not take the sums of the first pass for the bias.
  if (GetParam() == EXPERTD_LAYOUT_EXPERT)
    trips[0].combine.buffers[kOut] = trips[0].combine.buffers[kBias0];
  LoseAUnitAndMask(trips[1].combine, 1);
  group_.OnEachRank([&](LocalRank& rank) {
    if (rank.rank() == 1) return;
    const Trip& trip = trips[rank.rank()];
    rank.Run(trip.combine);
    EXPECT_EQ(rank.TakeError(), "");
    EXPECT_EQ(trip.combine.buffer<int32_t>(kMissing)[1], rank.rank() == 0 ? 1 : 0);
    EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
  });
  GoOnWithoutIt();
}

INSTANTIATE_TEST_SUITE_P(Layouts, DeathHalfway,
                         testing::Values(EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT,
                                         EXPERTD_LAYOUT_EXPANDED));

}  // namespace
}  // namespace expertd::test
