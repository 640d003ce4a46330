// The low-latency protocol across nodes: its choice, its messages, and steps in which it meets the
// relay protocol.

#include <gmock/gmock.h>

#include <set>

#include "kernels/host/commands.h"
#include "tests/protocol/dice.h"
#include "tests/protocol/inboxes.h"

namespace expertd::test {
namespace {

using reference::Batch;
using reference::Routing;
using testing::HasSubstr;

constexpr int kRelayed = kMaxLowLatencyTokens + 1;

/// A group of nodes of eight, whose slots have the size that the library advises.
bool GoesDirect(int ranks, Layout layout, int max_tokens, Op op, Policy policy = Policy::kFail) {
  const Shape shape{layout, Format::kCastFp8, 7168, std::max(256, ranks), 8, max_tokens};
  const View view{.layout = {.ranks = ranks,
                             .slot_bytes = SlotBytesFor(shape, ranks).value(),
                             .nodes = ranks / 8,
                             .policy = policy}};
  return Geometry::For(view, {.op = op, .shape = shape}).low_latency;
}

TEST(Direct, ServersDecodeBatchesGoDirectAndLargeOnesThroughRelays) {
  for (const Op op : {Op::kDispatch, Op::kCombine}) {
    for (int ranks = 16; ranks <= kMaxLowLatencyRanks; ranks *= 2) {
      EXPECT_TRUE(GoesDirect(ranks, Layout::kExpert, 1, op));
      EXPECT_TRUE(GoesDirect(ranks, Layout::kExpert, ranks <= 128 ? 256 : 128, op)) << ranks;
      EXPECT_TRUE(GoesDirect(ranks, Layout::kToken, 32, op)) << ranks;
      EXPECT_FALSE(GoesDirect(ranks, Layout::kExpert, 4096, op)) << ranks;
      EXPECT_FALSE(GoesDirect(ranks, Layout::kToken, 1024, op)) << ranks;
    }
    EXPECT_FALSE(GoesDirect(2 * kMaxLowLatencyRanks, Layout::kExpert, 1, op));
  }
  // Relays save most between two nodes, and nothing where no rank may rely on a third.
  const auto most = [](int ranks, Policy policy) {
    int tokens = 0;
    while (GoesDirect(ranks, Layout::kToken, tokens + 1, Op::kCombine, policy)) ++tokens;
    return tokens;
  };
  EXPECT_LT(most(16, Policy::kFail), most(64, Policy::kFail));
  EXPECT_LT(most(64, Policy::kFail), most(64, Policy::kMask));
}

TEST(Direct, TheChoiceIgnoresWhatRanksMayGiveDifferently) {
  Dice dice(1);
  int direct = 0;
  for (int attempt = 0; attempt < 2000; ++attempt) {
    const int ranks = dice.Between(2, 300);
    const Shape shape{static_cast<Layout>(dice.Between(0, 2)),
                      Format::kCastFp8,
                      8 * dice.Between(1, 1024),
                      dice.Between(1, 1024),
                      dice.Between(1, 8),
                      dice.Between(1, 1 << dice.Between(1, 11))};
    View view{.layout = {ranks, SlotBytesFor(shape, ranks).value(), 0, dice.Between(2, ranks)}};
    Command command{.op = dice.Flip() ? Op::kDispatch : Op::kCombine, .shape = shape};
    const bool first = Geometry::For(view, command).low_latency;
    view.rank = view.ranks_before = dice.Between(0, ranks - 1);
    command.tokens = dice.Between(0, shape.max_tokens);
    command.phase = static_cast<Phase>(dice.Between(0, 2));
    command.capacity = dice.Between(0, 1000);
    EXPECT_EQ(Geometry::For(view, command).low_latency, first);
    direct += first ? 1 : 0;
  }
  EXPECT_THAT(direct, testing::AllOf(testing::Gt(500), testing::Lt(1900)));
}

struct Counts {
  int crossings;
  int64_t puts;
  int64_t signals;
  int64_t bytes;
};

/// Counts a fused dispatch and its combine.
std::array<Counts, 2> CountTrip(LocalGroup& group, Batch batch) {
  batch.node_starts = group.node_starts();
  std::deque<Trip> trips;
  for (int rank = 0; rank < batch.ranks(); ++rank) trips.emplace_back(group[rank], batch);
  const auto count = [&](Command Trip::*command) {
    group.network().ForgetCrossings();
    group.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].*command); });
    Network::Counters& counters = group.network().counters();
    return Counts{counters.crossings, counters.puts.exchange(0), counters.signals.exchange(0),
                  counters.bytes.exchange(0)};
  };
  const std::array counts = {count(&Trip::dispatch), count(&Trip::combine)};
  for (const Trip& trip : trips) {
    EXPECT_EQ(trip.CheckDispatch(), absl::OkStatus());
    EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
  }
  return counts;
}

TEST(Direct, APairCrossesTheNetworkTwiceAndThroughRelaysMoreOften) {
  const Batch batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, 256, 8, 4, 8},
                                {8, 8, 8, 8}, Routing::kUniform, 1);
  for (const bool relays : {false, true}) {
    // With more blocks, one could read a signal on which the block that posts does not depend.
    LocalGroup group(
        {.ranks = 4, .grid = {1, 1, 1}, .nodes = {2, 2}, .high_throughput_only = relays});
    const auto [dispatch, combine] = CountTrip(group, batch);
    // Relays need three. A slow relay adds to the count, by reading signals sooner than it must.
    EXPECT_THAT(dispatch.crossings + combine.crossings,
                relays ? testing::Matcher<int>(testing::Ge(3)) : testing::Eq(2));
  }
}

TEST(Direct, EachRankOfAnotherNodeGetsOnePutWithLittleButItsRows) {
  constexpr int kHidden = 7168;
  constexpr int kTokens = 16;
  LocalGroup group({.ranks = 6, .grid = {2, 1, 1}, .slot_bytes = 2 << 20, .nodes = {3, 3}});
  const Batch batch =
      MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, kHidden, 24, 4, kTokens},
                std::vector(6, kTokens), Routing::kUniform, 2);
  double entries = 0;
  double rows = 0;
  for (int rank = 0; rank < 6; ++rank) {
    for (int token = 0; token < kTokens; ++token) {
      std::set<int> experts;
      std::set<int> ranks;
      for (const int id : batch.IdsOf(rank, token)) {
        if (batch.RankOf(id) / 3 == rank / 3) continue;
        experts.insert(id);
        ranks.insert(batch.RankOf(id));
      }
      entries += static_cast<double>(ranks.size());
      rows += static_cast<double>(experts.size());
    }
  }
  const auto [dispatch, combine] = CountTrip(group, batch);
  for (const Counts& counts : {dispatch, combine}) {
    EXPECT_EQ(counts.puts, 6 * 3);
    EXPECT_EQ(counts.signals, 6 * 3);
  }
  constexpr int kCastBytes = kHidden + 4 * (kHidden / kScaleBlock);
  EXPECT_NEAR(static_cast<double>(dispatch.bytes) / (entries * kCastBytes), 1.02, 0.02);
  EXPECT_NEAR(static_cast<double>(combine.bytes) / (rows * 2 * kHidden), 1.005, 0.005);
}

class DirectAndRelayed : public testing::TestWithParam<int> {};

// Each step stages its puts in the slots of the step before, whichever protocol that took. So here
// the ranks run on without meeting, each as far ahead as the protocols let it.
TEST_P(DirectAndRelayed, StepsFollowOneAnotherInAnyOrder) {
  Dice dice(GetParam());
  const bool masks = GetParam() % 4 == 3;
  LocalGroup group({.ranks = 5,
                    .grid = {dice.Between(1, 3), 1, dice.Between(1, 2)},
                    .slot_bytes = masks ? 4U << 20 : 64U << 10,
                    .nodes = dice.Flip() ? std::vector{3, 2} : std::vector{2, 1, 2},
                    .policy = masks ? Policy::kMask : Policy::kFail,
                    .seed = dice.Bits()});
  std::vector<Batch> batches;
  for (int trip = 0; trip < 8; ++trip) {
    expertd_shape shape = dice.Shape(dice.MaxTokens());
    const bool relays = dice.Flip();
    if (relays) shape.layout = EXPERTD_LAYOUT_TOKEN;
    if (!relays || masks) shape.hidden = 8 * dice.Between(1, 12);
    Batch& batch = batches.emplace_back(dice.Batch(shape, 5));
    if (relays) batch.shape.max_tokens = kRelayed;
    if (!masks) batch.node_starts = group.node_starts();
  }
  const uint32_t order = dice.Bits();
  group.OnEachRank([&](LocalRank& rank) {
    std::deque<Trip> trips;
    for (const Batch& batch : batches) trips.emplace_back(rank, batch);
    size_t combined = 0;
    for (size_t i = 0; i < trips.size(); ++i) {
      rank.Run(trips[i].dispatch);
      while (combined <= i && ((order >> i & 1) != 0 || i + 1 == trips.size())) {
        rank.Run(trips[combined++].combine);
      }
    }
    EXPECT_EQ(rank.TakeError(), "");
    for (const Trip& trip : trips) {
      EXPECT_EQ(trip.CheckDispatch(), absl::OkStatus());
      EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
    }
  });
  ExpectEmptyInboxes(group);
}

INSTANTIATE_TEST_SUITE_P(Seeds, DirectAndRelayed, testing::Range(0, 12));

TEST(Direct, RanksThatChooseDifferentProtocolsHearWhyAndStayInStep) {
  for (const Policy policy : {Policy::kFail, Policy::kMask}) {
    LocalGroup group({.ranks = 4, .slot_bytes = 4 << 20, .nodes = {2, 2}, .policy = policy});
    Batch batch = MakeBatch({EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 256, 8, 3, 60},
                            {60, 5, 9, 44}, Routing::kUniform, 4);
    if (policy == Policy::kFail) batch.node_starts = group.node_starts();
    // In some of these, a rank that goes direct is the relay of one that does not.
    for (const uint32_t relaying : {0b0001, 0b0111, 0b1001, 0b1100}) {
      group.OnEachRank([&](LocalRank& rank) {
        Trip trip(rank, batch);
        if ((relaying >> rank.rank() & 1) != 0) trip.dispatch.shape.max_tokens = kRelayed;
        const bool split = rank.rank() == 2;
        if (split) rank.Run(InPhase(trip.dispatch, Phase::kSend));
        rank.Run(InPhase(trip.dispatch, split ? Phase::kReceive : Phase::kBoth));
        EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree: max_tokens"));
        Trip(rank, batch).RunAndCheck();
      });
      ExpectEmptyInboxes(group);
    }
  }
}

TEST(Direct, RanksThatDisagreeOnTheShapeStayWithinBoundsAndInStep) {
  LocalGroup group({.ranks = 3, .nodes = {2, 1}});
  const auto batch_of = [&](int hidden, int experts, int topk) {
    Batch batch =
        MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, hidden, experts, topk, 12},
                  {12, 12, 12}, Routing::kUniform, 4);
    batch.node_starts = group.node_starts();
    return batch;
  };
  const Batch usual = batch_of(512, 6, 3);
  for (const Batch& other : {batch_of(1024, 6, 3), batch_of(512, 48, 3), batch_of(512, 6, 2)}) {
    group.OnEachRank([&](LocalRank& rank) {
      rank.Run(Trip(rank, rank.rank() == 2 ? other : usual).dispatch);
      EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree"));
      Trip(rank, usual).RunAndCheck();
    });
    ExpectEmptyInboxes(group);
  }
}

TEST(Direct, ARowThatAHandleHasLostShiftsNoOtherToAWrongToken) {
  LocalGroup group({.ranks = 2, .nodes = {1, 1}});
  // Both of each token's experts are on rank 0.
  const Batch batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 64, 4, 2, 4}, {0, 4},
                                Routing::kSame, 4);
  std::array trips = {Trip(group[0], batch), Trip(group[1], batch)};
  group.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].dispatch); });
  const Command& combine = trips[0].combine;
  const uint64_t received = Geometry::For(group[0].view(), combine).handle.received;
  At<Received>(combine.buffer(kHandle), received)->row = -1;
  group.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].combine); });
  EXPECT_THAT(group[1].TakeError(), HasSubstr("rank 0"));
  EXPECT_TRUE(std::ranges::all_of(std::span(trips[1].combine.buffer<reference::Bf16>(kOut), 4 * 64),
                                  reference::IsBf16Nan));
}

TEST(Direct, ARankThatHasSentItsMessageMayLeaveBeforeTheClosingBlockStarts) {
  Batch batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 64, 4, 2, 4}, {4, 4},
                          Routing::kUniform, 5);
  for (const Op last : {Op::kDispatch, Op::kCombine}) {
    LocalGroup group({.ranks = 2, .nodes = {1, 1}, .seed = 2});
    ASSERT_FALSE(group.network().signals_are_on_gpu());
    batch.node_starts = group.node_starts();
    std::array trips = {Trip(group[0], batch), Trip(group[1], batch)};
    const auto command = last == Op::kDispatch ? &Trip::dispatch : &Trip::combine;
    group.OnEachRank([&](LocalRank& rank) {
      const Trip& trip = trips[rank.rank()];
      if (last == Op::kCombine) rank.Run(trip.dispatch);
      rank.Run(InPhase(trip.*command, Phase::kSend));
    });
    group[1].Run(InPhase(trips[1].*command, Phase::kReceive));
    group.network().AwaitDelivery(1);
    StoreRelease(group[0].board().gone[0], 1U << 1);
    group[0].DelayLastBlock(absl::Milliseconds(100));
    group[0].Run(InPhase(trips[0].*command, Phase::kReceive));
    EXPECT_EQ(group[0].TakeError(), "");
    EXPECT_EQ(last == Op::kDispatch ? trips[0].CheckDispatch() : trips[0].CheckCombine(),
              absl::OkStatus());
  }
}

TEST(Direct, NeighboursRowsBeyondTheInboxGoBehindAFlag) {
  LocalGroup group({.ranks = 3, .grid = {2, 1, 1}, .slot_bytes = 2 << 20, .nodes = {2, 1}});
  for (const auto layout : {EXPERTD_LAYOUT_EXPERT, EXPERTD_LAYOUT_TOKEN}) {
    Batch batch = MakeBatch({layout, EXPERTD_FORMAT_BF16, 16384, 6, 2, 20}, {20, 2, 19},
                            Routing::kUniform, 3);
    batch.node_starts = group.node_starts();
    group[0].traffic().announced = 0;
    group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(rank.rank() == 1); });
    EXPECT_EQ(group[0].traffic().announced, 2);
  }
  ExpectEmptyInboxes(group);
}

TEST(Direct, AnEngineGoesOnOrStopsAsOnOneNode) {
  for (const uint64_t seed : {1, 2}) {
    LocalGroup group({.ranks = 3, .grid = {2, 1, 2}, .nodes = {2, 1}, .seed = seed});
    Batch batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, 136, 6, 3, 12},
                            {12, 7, 9}, Routing::kRagged, seed);
    batch.node_starts = group.node_starts();
    group.OnEachRank([&](LocalRank& rank) {
      const LocalRank::Serving serving(rank, absl::Hours(1));
      for (int late = 0; late < 3; ++late) {
        const Trip trip(rank, batch, {.in_window = true});
        for (Command command : {trip.dispatch, trip.combine}) {
          if (rank.rank() == late) std::this_thread::sleep_for(std::chrono::milliseconds(5));
          const Command receive = InPhase(command, Phase::kReceive);
          command.starts = 1;
          rank.Run(command);
          rank.Run(receive);
        }
        EXPECT_EQ(rank.TakeError(), "");
        EXPECT_EQ(trip.CheckDispatch(), absl::OkStatus());
        EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
      }
    });
  }
}

}  // namespace
}  // namespace expertd::test
