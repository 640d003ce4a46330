// A rank that fails, or whose memory is garbage, gives its peers an error and never a wrong row.

#include <gmock/gmock.h>

#include <random>

#include "kernels/host/commands.h"
#include "tests/protocol/trip.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::HasSubstr;

/// The parameters are the layout, `high_throughput_only`, and whether each rank is a node.
class Trust : public testing::TestWithParam<std::tuple<expertd_layout, bool, bool>> {
 protected:
  static bool bulk() { return std::get<1>(GetParam()); }
  static bool apart() { return std::get<2>(GetParam()); }
  static LocalOptions TwoRanks(LocalOptions options = {}) {
    options.ranks = 2;
    options.high_throughput_only = bulk();
    if (apart()) options.nodes = {1, 1};
    return options;
  }
  static void ExpectNoRows(const Trip& trip) {
    EXPECT_THAT(std::span(trip.dispatch.buffer<const int32_t>(kExpertCounts), 3), Each(0));
  }
  static void ExpectNan(const Trip& trip) {
    const size_t values = static_cast<size_t>(trip.combine.tokens) * trip.combine.shape.hidden;
    EXPECT_TRUE(std::ranges::all_of(std::span(trip.combine.buffer<reference::Bf16>(kOut), values),
                                    reference::IsBf16Nan));
  }
  static void Scribble(std::byte* memory, uint64_t bytes, std::mt19937& random) {
    // Small numbers pass more checks than random bits do.
    const uint32_t value = random() % 2 == 0 ? random() : random() % 64 - 2;
    std::memcpy(memory + random() % (bytes / 4) * 4, &value, 4);
  }

  const reference::Batch batch_ =
      MakeBatch({std::get<0>(GetParam()), EXPERTD_FORMAT_CAST_FP8, 264, 6, 3, 20}, {20, 17},
                reference::Routing::kUniform, 11);
};

class TrustOnOneNode : public Trust {};

TEST_P(Trust, ABadIdFailsTheOperationOnEveryRankAndLeavesTheGroupUsable) {
  LocalGroup group(TwoRanks());
  group.OnEachRank([&](LocalRank& rank) {
    Trip trip(rank, batch_, {.in_window = true});
    if (rank.rank() == 1) trip.dispatch.buffer<int32_t>(kIds)[5 * 3 + 1] = 6;
    rank.Run(trip.dispatch);
    EXPECT_THAT(rank.TakeError(), HasSubstr("token 5 of rank 1 has the expert id 6"));
    ExpectNoRows(trip);
    rank.Run(trip.combine);
    EXPECT_THAT(rank.TakeError(), HasSubstr("is from a dispatch that failed"));
    ExpectNan(trip);
    Trip(rank, batch_, {.in_window = true}).RunAndCheck();
  });
}

TEST_P(Trust, ACombineAgainstABarrierEndsWithoutATimeout) {
  LocalGroup group(TwoRanks());
  group.OnEachRank([&](LocalRank& rank) {
    Trip trip(rank, batch_, {.in_window = true});
    rank.Run(trip.dispatch);
    rank.Run(rank.rank() == 0 ? trip.combine : Command{Op::kBarrier});
    EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree: the operation is"));
    Trip(rank, batch_, {.in_window = true}).RunAndCheck();
  });
}

TEST_P(TrustOnOneNode, ARankThatComesAfterItsPeerGaveUpGetsAnErrorAndNotStaleRows) {
  // A rank waits for its own blocks too, and a busy machine starts them late.
  LocalGroup group(TwoRanks({.timeout = absl::Seconds(1)}));
  for (int rank = 0; rank < 2; ++rank) {
    const Trip trip(group[rank], batch_, {.in_window = true});
    group[rank].Run(trip.dispatch);
    EXPECT_THAT(group[rank].TakeError(), HasSubstr("for rank 1, which has not posted"));
    ExpectNoRows(trip);
    group[rank].Run(trip.combine);
    EXPECT_THAT(group[rank].TakeError(), HasSubstr("timed out"));
    ExpectNan(trip);
  }
}

// What these two guard against is an access out of bounds, which AddressSanitizer reports. Without
// it, they still show that the operations end and that the checks fire.
TEST_P(Trust, GarbageInAHandleStaysWithinBounds) {
  std::mt19937 random(13);
  int failed = 0;
  for (int attempt = 0; attempt < 60; ++attempt) {
    LocalGroup group(TwoRanks({.grid = {1, 1, 1}, .timeout = absl::Seconds(1)}));
    std::array trips = {Trip(group[0], batch_), Trip(group[1], batch_)};
    group.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].dispatch); });
    const Command& combine = trips[0].combine;
    const uint64_t bytes = BytesOfBuffer(group[0].view(), combine, kHandle);
    // An owner waits for a row whose entry now names another token.
    for (int rank = 0; rank < 2; ++rank) StoreRelaxed(group[rank].board().timeout_ns, 50'000'000);
    for (int word = 0; word < 3; ++word) Scribble(combine.buffer(kHandle), bytes, random);
    group.OnEachRank([&](LocalRank& rank) { rank.Run(trips[rank.rank()].combine); });
    if (group[0].TakeError().empty()) continue;
    ++failed;
    ExpectNan(trips[0]);
  }
  EXPECT_GT(failed, 20);
}

TEST_P(Trust, GarbageInAPeersRoutingStaysWithinBounds) {
  std::mt19937 random(17);
  int failed = 0;
  for (int attempt = 0; attempt < 120; ++attempt) {
    LocalGroup group(TwoRanks({.grid = {1, 1, 1}, .timeout = absl::Milliseconds(20)}));
    std::array trips = {Trip(group[0], batch_), Trip(group[1], batch_)};
    for (int rank = 0; rank < 2; ++rank)
      group[rank].Run(InPhase(trips[rank].dispatch, Phase::kSend));
    const View& view = group[0].view();
    const uint64_t from =
        bulk() || apart() ? view.layout.slot_offset(0, 0, 1) : view.layout.inbox_offset(0, 0, 1);
    if (apart()) group.network().AwaitDelivery(1);
    const uint64_t header = apart() && !bulk() ? kHeaderBytes + sizeof(Header) : sizeof(Header);
    Scribble(view.window(0) + from, attempt % 2 == 0 ? header : 1024, random);
    group[0].Run(InPhase(trips[0].dispatch, Phase::kReceive));
    if (group[0].TakeError().empty()) continue;
    ++failed;
    ExpectNoRows(trips[0]);
  }
  EXPECT_GT(failed, apart() ? 10 : 30);
}

TEST(Agreement, AnIdleRankStaysInStepWhenItsPeersDisagreeOnWeights) {
  LocalGroup group({.ranks = 3, .slot_bytes = kMinSlotBytes});
  // Several rounds, in which rank 2 has neither tokens nor rows.
  const auto batch = MakeBatch({EXPERTD_LAYOUT_TOKEN, EXPERTD_FORMAT_BF16, 2048, 3, 2}, {20, 20, 0},
                               reference::Routing::kSame, 19);
  group.OnEachRank([&](LocalRank& rank) {
    Trip trip(rank, batch, {.extras = rank.rank() == 0});
    if (rank.rank() == 2) trip.combine.capacity = 0;
    rank.Run(trip.dispatch);
    rank.Run(trip.combine);
    EXPECT_THAT(rank.TakeError(), HasSubstr("ranks disagree: x_weights"));
    Trip(rank, batch).RunAndCheck();
  });
}

TEST(Blame, ARankWithNoRowsNamesTheAbsentRankAndNotTheOneThatWaitsForIt) {
  LocalGroup group({.ranks = 3, .grid = {1, 1, 1}});
  // Rank 0 receives every token, so it alone needs weights before it can publish.
  const auto batch = MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 8, 3, 1, 20},
                               {20, 20, 20}, reference::Routing::kSame, 23);
  group.OnEachRank([&](LocalRank& rank) {
    const Trip trip(rank, batch);
    rank.Run(trip.dispatch);
    if (rank.rank() == 2) return;
    if (rank.rank() == 1) StoreRelaxed(rank.board().timeout_ns, 500'000'000);
    rank.Run(trip.combine);
    EXPECT_THAT(rank.TakeError(), HasSubstr("for rank 2, which has not posted"));
  });
}

TEST(Limits, AnExpertLayoutOfMoreRowsThanAHandleCanNumberIsRefused) {
  LocalGroup group({.ranks = 3});
  const Command count{.op = Op::kCount,
                      .shape = {Layout::kExpert, Format::kBf16, 8, kMaxExperts, 1, kMaxTokens}};
  EXPECT_THAT(std::string(CheckCommand(group[0].view(), count).message()),
              HasSubstr("under 2^31 rows"));
}

const auto kPlainLayouts = testing::Values(EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT);

INSTANTIATE_TEST_SUITE_P(Layouts, Trust,
                         testing::Combine(kPlainLayouts, testing::Bool(), testing::Bool()));
INSTANTIATE_TEST_SUITE_P(Layouts, TrustOnOneNode,
                         testing::Combine(kPlainLayouts, testing::Bool(), testing::Values(false)));

}  // namespace
}  // namespace expertd::test
