// The port's credits, contexts and quiet, over the model.
#include <gtest/gtest.h>

#include <set>

#include "tests/gin/model.h"

namespace expertd::test {
namespace {

/// Several times what a queue holds.
constexpr int kMany = 500;

/// Until one is given up.
Revocation PutMany(GinModel& model, int rank, int lane, int peer, int count = kMany) {
  Revocation given_up;
  for (uint64_t i = 0; std::cmp_less(i, count) && !given_up; ++i) {
    given_up = model.port(rank).Put(model, model.view(rank), {lane, peer, 16 * i, 0, 16});
  }
  return given_up;
}

Revocation RaiseControlMessage(GinModel& model, int rank, int lane, int peer, uint64_t rise = 1) {
  const Raise raise{lane, peer, SignalIndex(lane, Signal::kControlMessage, rank), rise, rise};
  return model.port(rank).Raise(model, model.view(rank), raise);
}

uint64_t ReadControlMessage(GinModel& model, int rank, int lane, int source) {
  const int index = SignalIndex(lane, Signal::kControlMessage, source);
  return model.port(rank).ReadSignal(model.view(rank), lane, source, index);
}

Revocation Quiet(GinModel& model, int rank) {
  return model.port(rank).Quiet(model, model.view(rank), 0);
}

TEST(GinCredits, TargetsAreComparedSignedAndAcrossTheWrap) {
  const GinCredits credits = GinCredits::ForDepth(128);
  EXPECT_EQ(credits.After(-3), -16);
  EXPECT_TRUE(GinCredits::Reached(0, credits.After(-3)));
  EXPECT_FALSE(GinCredits::Reached(15, credits.After(0)));
  constexpr int64_t kWrap = int64_t{1} << GinCredits::kCounterBits;
  EXPECT_TRUE(GinCredits::Reached(3, kWrap - 16));
  EXPECT_FALSE(GinCredits::Reached(kWrap - 1, kWrap + 16));
}

TEST(GinPort, FirstOperationsWaitForNothing) {
  GinModel model(2);
  model.Cut(0, 1);
  EXPECT_FALSE(PutMany(model, 0, 0, 1, 32));
  EXPECT_EQ(model.Now(), 0);
}

TEST(GinPort, SignalFollowsItsPutsOnEveryContext) {
  constexpr int kRanks = 4;
  GinModel model(kRanks);
  std::set<int> contexts;
  for (int route = 0; route < kRanks * kRanks * kLanes; ++route) {
    const int rank = route % kRanks;
    const int peer = route / kRanks % kRanks;
    const int lane = route / kRanks / kRanks;
    if (rank == peer) continue;
    const size_t before = model.arrived(peer).size();
    ASSERT_FALSE(PutMany(model, rank, lane, peer, 50));
    ASSERT_FALSE(RaiseControlMessage(model, rank, lane, peer, 7));
    ASSERT_FALSE(Await(model, model.view(peer), lane, rank,
                       [&] { return ReadControlMessage(model, peer, lane, rank) == 7; }))
        << "from rank " << rank << " to rank " << peer << " on lane " << lane;
    EXPECT_EQ(model.arrived(peer).size(), before + 50);
    contexts.insert(model.ContextFor(lane, rank, peer));
  }
  EXPECT_EQ(contexts.size(), GinModel::kContexts);
}

TEST(GinPort, RowsOfEachRailAndToEachNodeTakeTurnsOnTheContexts) {
  constexpr int kRails = 8;
  constexpr int kContexts = GinModel::kContexts;
  GinModel model(2);
  for (const int nodes : {2, 4}) {
    NodeTable table{};
    for (int rank = 0; rank < nodes * kRails; ++rank)
      table.of[rank] = static_cast<int16_t>(rank / kRails);
    const auto context = [&](int lane, int rail, int node, int other) {
      return model.port(0).ContextFor(lane, node * kRails + rail, other * kRails + rail, table);
    };
    for (int turn = 0; turn < nodes * kLanes; ++turn) {
      const int node = turn / kLanes;
      const int lane = turn % kLanes;
      std::array<int, kContexts> batches{};
      for (int rail = 0; rail < kRails; ++rail) {
        std::set<int> own;
        for (int other = 0; other < nodes; ++other) {
          if (other == node) continue;
          const int taken = context(lane, rail, node, other);
          EXPECT_EQ(taken, context(lane, rail, other, node));
          // Two GPUs on one switch share its two NICs.
          EXPECT_NE(taken % 2, context(lane, rail ^ 1, node, other) % 2);
          own.insert(taken);
          ++batches[taken];
        }
        EXPECT_EQ(own.size(), nodes - 1);
      }
      for (const int count : batches) EXPECT_EQ(count, kRails * (nodes - 1) / kContexts);
    }
  }
}

TEST(GinPort, APutAndItsSignalAreOneOperationBehindTheEarlierPuts) {
  constexpr uint64_t kLast = 1 << 20;
  const int index = SignalIndex(0, Signal::kControlMessage, 0);
  for (uint32_t seed = 1; seed <= 20; ++seed) {
    GinModel model(2, Policy::kFail, seed);
    ASSERT_FALSE(PutMany(model, 0, 0, 1, 50));
    ASSERT_FALSE(
        model.port(0).PutAndRaise(model, model.view(0), {0, 1, kLast, 0, 32}, {0, 1, index, 3, 3}));
    ASSERT_FALSE(
        Await(model, model.view(1), 0, 0, [&] { return ReadControlMessage(model, 1, 0, 0) == 3; }));
    ASSERT_EQ(model.arrived(1).size(), 51);
    EXPECT_EQ(model.arrived(1).back(), kLast);
    const GinLink& link = model.links(0, 1)[model.ContextFor(0, 0, 1)];
    EXPECT_EQ(std::tuple(link.tickets, link.puts, link.put_bytes, link.signals),
              std::tuple(51, 51, 50 * 16 + 32, 1));
  }
}

TEST(GinPort, QuietCoversBothLanesAndASlowContext) {
  for (uint32_t seed = 1; seed <= 40; ++seed) {
    GinModel model(3, Policy::kFail, seed);
    model.queue(0, 2, model.ContextFor(1, 0, 2)).held_until = 5'000'000;
    // The quiet's own signal falls at each place of a batch.
    for (const int lane : {0, 1}) ASSERT_FALSE(PutMany(model, 0, lane, 1, 100 + seed));
    ASSERT_FALSE(PutMany(model, 0, 1, 2, 5));
    ASSERT_FALSE(Quiet(model, 0));
    EXPECT_EQ(model.arrived(1).size(), 2 * (100 + seed));
    EXPECT_EQ(model.arrived(2).size(), 5);
    EXPECT_LE(model.max_entries(), GinModel::kDepth);
  }
}

TEST(GinPort, QuietIsNotEndedByTheOtherLanesLaterPuts) {
  GinModel model(3);
  model.queue(0, 2, model.ContextFor(1, 0, 2)).first_is_stuck = true;
  ASSERT_FALSE(PutMany(model, 0, 0, 1, 1));
  // The quiet's signal ends a batch, and the later put begins the next.
  ASSERT_FALSE(PutMany(model, 0, 1, 2, 15));
  model.Meanwhile([&] { EXPECT_FALSE(PutMany(model, 0, 1, 2, 1)); });
  EXPECT_EQ(Quiet(model, 0).fault().rank, 2);
}

TEST(GinPort, LanesShareTheCreditsOfASingleContext) {
  GinModel model(2, Policy::kFail, 1, 1);
  model.Cut(0, 1);
  int posted = 0;
  while (posted < kMany && !PutMany(model, 0, posted % kLanes, 1, 1)) ++posted;
  EXPECT_EQ(posted, 32);
}

TEST(GinPort, DeadPeerEndsAPutWithAFaultThatNamesIt) {
  GinModel model(3);
  model.Cut(0, 2);
  const Fault fault = PutMany(model, 0, 0, 2).fault();
  EXPECT_EQ(fault.cause, Cause::kTimeout);
  EXPECT_EQ(fault.rank, 2);
  EXPECT_LE(model.max_entries(), GinModel::kDepth);
}

TEST(GinPort, DeadPeerEndsAQuiet) {
  GinModel model(2);
  model.Cut(0, 1);
  ASSERT_FALSE(PutMany(model, 0, 1, 1, 1));
  EXPECT_EQ(Quiet(model, 0).fault().cause, Cause::kTimeout);
}

TEST(GinPort, LaterCompletionsDoNotStandInForAStuckOne) {
  GinModel model(2);
  model.queue(0, 1, model.ContextFor(0, 0, 1)).first_is_stuck = true;
  EXPECT_EQ(PutMany(model, 0, 0, 1).fault().cause, Cause::kTimeout);
  EXPECT_LE(model.max_entries(), GinModel::kDepth);
}

TEST(GinPort, NoSignalFollowsAPutThatWasGivenUp) {
  GinModel model(2);
  model.Cut(0, 1);
  ASSERT_TRUE(PutMany(model, 0, 0, 1));
  model.queue(0, 1, model.ContextFor(0, 0, 1)).held_until = 0;
  EXPECT_TRUE(RaiseControlMessage(model, 0, 0, 1));
  for (int i = 0; i < 1000; ++i) model.Pause(0);
  EXPECT_EQ(model.arrived(1).size(), 32);
  EXPECT_TRUE(RaiseControlMessage(model, 0, 0, 1));
  for (int i = 0; i < 1000; ++i) model.Pause(0);
  EXPECT_EQ(ReadControlMessage(model, 1, 0, 0), 0);
}

TEST(GinPort, PeerThatIsGoneHoldsUpNothing) {
  for (const Policy policy : {Policy::kFail, Policy::kMask}) {
    GinModel model(3, policy);
    model.Cut(0, 1);
    model.board(0).gone[0] = 1 << 1;
    EXPECT_FALSE(PutMany(model, 0, 0, 1));
    EXPECT_FALSE(RaiseControlMessage(model, 0, 1, 1));
    EXPECT_FALSE(PutMany(model, 0, 0, 2, 10));
    EXPECT_FALSE(Quiet(model, 0));
    EXPECT_EQ(model.arrived(2).size(), 10);
    EXPECT_LT(model.Now(), 10 * kBoardIntervalNs);
    EXPECT_LE(model.max_entries(), GinModel::kDepth);
    EXPECT_FALSE(LoadRevocation(model.view(0)));
  }
}

TEST(GinPort, RankWithoutAnAddressGetsNothing) {
  GinModel model(2, Policy::kMask);
  std::fill_n(model.links(0, 1), GinModel::kContexts, GinLink{});
  EXPECT_FALSE(PutMany(model, 0, 0, 1));
  EXPECT_FALSE(Quiet(model, 0));
  EXPECT_EQ(model.max_entries(), 0);
}

}  // namespace
}  // namespace expertd::test
