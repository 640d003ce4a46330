// Groups that span nodes, over a network that delays and reorders. direct_test.cc has what is
// particular to the low-latency protocol there.

#include <gmock/gmock.h>

#include <numeric>

#include "tests/protocol/dice.h"

namespace expertd::test {
namespace {

using reference::Batch;
using reference::Routing;
using testing::HasSubstr;

Batch BatchOn(LocalGroup& group, const expertd_shape& shape, const std::vector<int>& tokens,
              Routing routing = Routing::kUniform) {
  Batch batch = reference::MakeBatch(shape, tokens, routing, 1);
  batch.node_starts = group.node_starts();
  return batch;
}

class RandomNodes : public testing::TestWithParam<int> {};

TEST_P(RandomNodes, EqualTheReference) {
  Dice dice(GetParam());
  const bool rounds = GetParam() % 3 == 1;
  const bool masks = GetParam() % 6 == 2;
  std::vector<int> nodes(dice.Between(2, 3));
  for (int& size : nodes) size = dice.Between(1, 3);
  const int ranks = std::accumulate(nodes.begin(), nodes.end(), 0);
  LocalGroup group({.ranks = ranks,
                    .grid = {dice.Between(1, 3), dice.Between(1, 2), dice.Between(1, 2)},
                    .slot_bytes = rounds ? kMinSlotBytes : 1 << 20,
                    .heap_bytes = 1 << 20,
                    .first_sequence = (uint64_t{1} << dice.Between(8, 32)) - 2,
                    .nodes = nodes,
                    .policy = masks ? Policy::kMask : Policy::kFail,
                    .seed = dice.Bits(),
                    .high_throughput_only = GetParam() >= 18});
  for (int trip = 0; trip < 3; ++trip) {
    Batch batch = dice.Batch(dice.Shape(dice.MaxTokens()), ranks);
    if (!masks) batch.node_starts = group.node_starts();
    const TripOptions options{.weighted = dice.Flip(), .extras = dice.Flip()};
    // All fused, all split, and some of each.
    const uint32_t split = rounds || trip == 0 ? 0 : trip == 1 ? ~0U : dice.Bits();
    group.OnEachRank([&](LocalRank& rank) {
      Trip(rank, batch, options).RunAndCheck((split >> rank.rank() & 1) != 0);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomNodes, testing::Range(0, 36));

/// The parameter is `high_throughput_only`.
class NodesBy : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Protocols, NodesBy, testing::Bool());

TEST(Nodes, LargeBatchesGoInChunksAndRounds) {
  LocalGroup group({.ranks = 4,
                    .grid = {2, 1, 1},
                    .slot_bytes = 2 << 20,
                    .nodes = {3, 1},
                    .high_throughput_only = true});
  for (const auto layout : {EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT}) {
    const Batch batch = BatchOn(group, {layout, EXPERTD_FORMAT_BF16, 16384, 4, 2, 80},
                                {80, 3, 0, 45}, Routing::kRagged);
    group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch, {.extras = true}).RunAndCheck(); });
  }
}

TEST(Nodes, ACombineAwaitsANodeBatchWhoseFirstChunkIsEmpty) {
  LocalGroup group({.ranks = 4, .grid = {1, 1, 1}, .nodes = {2, 2}, .high_throughput_only = true});
  group.network().SlowDown(1);
  for (int trip = 0; trip < 3; ++trip) {
    Batch batch =
        BatchOn(group, {EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 2048, 4, 1, 8}, {8, 8, 8, 8});
    batch.seed = trip;
    // The first chunk has four tokens, which stay at home.
    for (int i = 0; i < 32; ++i)
      batch.ids[i / 8][i % 8] = i % 8 < 4 ? i / 8 : (i < 16 ? 2 : 0) + (i + trip) % 2;
    group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
  }
}

TEST(Nodes, ARankThatAloneFailsADispatchLetsItsNeighboursFinishTheirs) {
  LocalGroup group(
      {.ranks = 4, .timeout = absl::Seconds(20), .nodes = {2, 2}, .high_throughput_only = true});
  const Batch batch =
      BatchOn(group, {EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 64, 8, 3, 10}, {0, 10, 10, 10});
  group.OnEachRank([&](LocalRank& rank) {
    // A rank without tokens shows only in its receive half that it wants weights.
    Trip trip(rank, batch);
    trip.dispatch.buffers[kWeights] = 0;
    if (rank.rank() != 0) trip.dispatch.buffers[kOutWeights] = 0;
    rank.Run(InPhase(trip.dispatch, Phase::kSend));
    rank.Run(InPhase(trip.dispatch, Phase::kReceive));
    if (rank.rank() == 0) {
      EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree"));
    } else {
      EXPECT_EQ(rank.TakeError(), "");
      EXPECT_EQ(trip.CheckDispatch(), absl::OkStatus());
    }
  });
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
}

TEST_P(NodesBy, AReceiveHalfThatDiffersFromItsSendHalfBreaksTheGroup) {
  LocalGroup group({.ranks = 2, .nodes = {1, 1}, .high_throughput_only = GetParam()});
  const Batch batch =
      BatchOn(group, {EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 64, 4, 2, 5}, {5, 5});
  std::array trips = {Trip(group[0], batch), Trip(group[1], batch)};
  for (const int rank : {0, 1}) group[rank].Run(InPhase(trips[rank].dispatch, Phase::kSend));
  group.network().AwaitDelivery(1);
  trips[0].dispatch.tag = 1;
  group[0].Run(InPhase(trips[0].dispatch, Phase::kReceive));
  EXPECT_NE(group[0].TakeError(), "");
  EXPECT_EQ(LoadRevocation(group[0].view()).fault().cause, Cause::kCorrupt);
}

TEST_P(NodesBy, ATokenHasTheSameBitsOnEveryRank) {
  constexpr int kRanks = 5;
  constexpr int kValues = 6 * 64;
  LocalGroup group(
      {.ranks = kRanks, .grid = {1, 1, 2}, .nodes = {3, 2}, .high_throughput_only = GetParam()});
  Batch batch = BatchOn(group, {EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 64, 10, 7, 6},
                        std::vector(kRanks, 6));
  std::ranges::fill(batch.ids, std::vector(batch.ids[0]));
  const reference::Inputs inputs = MakeInputs(batch, 0);
  std::vector<std::vector<reference::Bf16>> sums(kRanks);
  group.OnEachRank([&](LocalRank& rank) {
    Trip trip(rank, batch);
    std::ranges::copy(inputs.x, trip.dispatch.buffer<uint8_t>(kX));
    std::ranges::copy(inputs.weights, trip.combine.buffer<float>(kWeights));
    trip.combine.buffers[kX] = trip.dispatch.buffers[kOut];
    rank.Run(trip.dispatch);
    rank.Run(trip.combine);
    EXPECT_EQ(rank.TakeError(), "");
    const auto* out = trip.combine.buffer<reference::Bf16>(kOut);
    sums[rank.rank()].assign(out, out + kValues);
  });
  EXPECT_THAT(sums, testing::Each(sums[0]));
}

TEST_P(NodesBy, AGroupMayHaveMoreRanksThanANode) {
  constexpr int kRanks = kMaxNodeRanks + 3;
  LocalGroup group({.ranks = kRanks,
                    .grid = {1, 1, 1},
                    .slot_bytes = kMinSlotBytes,
                    .heap_bytes = 0,
                    .nodes = {kMaxNodeRanks, 3},
                    .high_throughput_only = GetParam()});
  const Batch batch = BatchOn(group, {EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 8, 100, 8, 3},
                              std::vector(kRanks, 3));
  group.OnEachRank([&](LocalRank& rank) { Trip(rank, batch).RunAndCheck(); });
}

TEST(Nodes, ARelayedRowCrossesToANodeOnceEachWay) {
  constexpr int kHidden = 7168;
  constexpr int kTopk = 8;
  for (const auto layout : {EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT}) {
    LocalGroup group(
        {.ranks = 6, .grid = {1, 1, 1}, .nodes = {3, 3}, .high_throughput_only = true});
    const Batch batch = BatchOn(group, {layout, EXPERTD_FORMAT_CAST_FP8, kHidden, 12, kTopk, 16},
                                std::vector(6, 16));
    double crossings = 0;
    std::deque<Trip> trips;
    for (int rank = 0; rank < 6; ++rank) {
      trips.emplace_back(group[rank], batch);
      for (int token = 0; token < 16; ++token) {
        crossings += std::ranges::any_of(batch.IdsOf(rank, token),
                                         [&](int id) { return batch.RankOf(id) / 3 != rank / 3; });
      }
    }
    const auto bytes_of_row = [&](Command Trip::*command) {
      group.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].*command); });
      return static_cast<double>(group.network().counters().bytes.exchange(0)) / crossings;
    };
    const int packed = kHidden + 4 * (kHidden / kScaleBlock) + 8 * kTopk;
    EXPECT_NEAR(bytes_of_row(&Trip::dispatch) / packed, 1.025, 0.025);
    EXPECT_NEAR(bytes_of_row(&Trip::combine) / (2 * kHidden), 1.025, 0.025);
    for (const Trip& trip : trips) EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
  }
}

// So the SMs are free while the network works.
TEST_P(NodesBy, SendHalvesWaitForNobodyAndShipAllRows) {
  LocalGroup group({.ranks = 4, .nodes = {2, 2}, .high_throughput_only = GetParam()});
  const Batch batch = BatchOn(
      group, {EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8, 256, 8, 4, 20}, {20, 9, 1, 20});
  std::deque<Trip> trips;
  for (int rank = 0; rank < 4; ++rank) trips.emplace_back(group[rank], batch);
  for (const auto command : {&Trip::dispatch, &Trip::combine}) {
    for (int rank = 0; rank < 4; ++rank)
      group[rank].Run(InPhase(trips[rank].*command, Phase::kSend));
    EXPECT_GT(group.network().counters().bytes.exchange(0), 0);
    group.OnEachRank([&](LocalRank& rank) {
      rank.Run(InPhase(trips[rank.rank()].*command, Phase::kReceive));
      EXPECT_EQ(rank.TakeError(), "");
    });
    EXPECT_EQ(group.network().counters().bytes, 0);
  }
  for (const Trip& trip : trips) EXPECT_EQ(trip.CheckCombine(), absl::OkStatus());
}

TEST(Nodes, ABarrierFollowsAllPutsAndSignalsEachRemoteRankOnce) {
  LocalGroup group({.ranks = 3, .nodes = {1, 2}, .pipe_bytes = 1 << 20});
  Command send{.op = Op::kSend, .peer = 2, .bytes = 1 << 20};
  send.buffers[kX] = reinterpret_cast<uint64_t>(group[0].Allocate(send.bytes, false));
  group[0].Run(send);
  group.network().counters().signals = 0;
  group.OnEachRank([&](LocalRank& rank) {
    rank.Run({.op = Op::kBarrier, .lane = 1});
    // Rank 1 has heard nothing of the message but through the barrier.
    const int index = SignalIndex(kPipeLane, Signal::kPipeData, 0);
    EXPECT_EQ(LoadAcquire(group[2].view().control(2).signals[index]), 1);
  });
  EXPECT_EQ(group.network().counters().signals, 4);
}

TEST_P(NodesBy, ABadIdOrShapeFailsEveryRankAndLeavesTheGroupUsable) {
  LocalGroup group({.ranks = 4, .nodes = {2, 2}, .high_throughput_only = GetParam()});
  const expertd_shape shape{EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 64, 8, 2, 10};
  const Batch batch = BatchOn(group, shape, {10, 10, 10, 10});
  group.OnEachRank([&](LocalRank& rank) {
    Trip bad(rank, batch);
    if (rank.rank() == 3) bad.dispatch.buffer<int32_t>(kIds)[5] = 8;
    rank.Run(bad.dispatch);
    EXPECT_THAT(rank.TakeError(), HasSubstr("token 2 of rank 3 has the expert id 8"));
    rank.Run(bad.combine);
    EXPECT_THAT(rank.TakeError(), HasSubstr("a dispatch that failed"));

    rank.Run(rank.rank() == 0 ? Command{Op::kBarrier} : Trip(rank, batch).dispatch);
    EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree"));
    Trip(rank, batch).RunAndCheck();
  });
}

}  // namespace
}  // namespace expertd::test
