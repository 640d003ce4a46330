// What kernels/protocol/port.h and daemon/transport/common/transport.h promise, over each
// transport.
#include <future>
#include <random>

#include "kernels/abi/atomics.h"
#include "tests/transport/checks.h"

namespace expertd::test {
namespace {

using testing::IsEmpty;

class Contract : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    if (GetParam().needs_rdma()) SKIP_WITHOUT_SOFT_ROCE();
    if (GetParam().needs_stand_in()) SKIP_WITHOUT_STAND_IN();
  }

  Network network_{GetParam()};
};

/// Each round sends every remote rank a slot in pieces of random sizes, and a signal. The receiver
/// checks it at once, and a second signal frees the slot.
void Exchange(const Rig& rig, int rank, int lane, uint64_t rounds, uint64_t bytes) {
  std::mt19937 random(rank * kLanes + lane);
  std::vector<int> peers;
  for (int peer = 0; peer < rig.ranks(); ++peer) {
    if (!rig.view(rank).is_local(peer)) peers.push_back(peer);
  }
  const auto seed = [&](uint64_t round, int from, int to) {
    return ((round * kMaxRanks + from) * kMaxRanks + to) * kLanes + lane;
  };
  for (uint64_t round = 1; round <= rounds; ++round) {
    for (const int peer : peers) {
      ASSERT_TRUE(rig.AwaitSignal(rank, peer, round - 1, lane, Signal::kPipeCredit));
      const uint64_t from = rig.outbox(peer, lane);
      Fill(rig.words(rank, from, bytes), seed(round, rank, peer));
      for (uint64_t at = 0, piece = 0; at < bytes; at += piece) {
        piece = Min<uint64_t>(bytes - at, 16 + random() % (bytes / 32) * 16);
        ASSERT_TRUE(rig.Put(rank, {lane, peer, rig.inbox(rank, lane) + at, from + at, piece}));
      }
      ASSERT_TRUE(rig.Raise(rank, peer, round, lane));
    }
    for (const int peer : peers) {
      ASSERT_TRUE(rig.AwaitSignal(rank, peer, round, lane));
      EXPECT_TRUE(Received(rig, rank, peer, bytes, seed(round, peer, rank), lane))
          << "round " << round << " from " << peer << " to " << rank;
      ASSERT_TRUE(rig.Raise(rank, peer, round, lane, Signal::kPipeCredit));
    }
  }
}

TEST_P(Contract, ASignalArrivesBehindItsPuts) {
  constexpr uint64_t kRounds = 12;
  constexpr uint64_t kBytes = 8192;
  Rig rig({.nodes = {2, 1, 2}, .slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network_.opener());
  InParallel(rig.ranks() * kLanes,
             [&](int index) { Exchange(rig, index / kLanes, index % kLanes, kRounds, kBytes); });

  ASSERT_TRUE(rig.Quiet(0));
  const std::vector<LinkCounters> counters = rig.transport(0).counters();
  EXPECT_EQ(counters[1].put_bytes + counters[1].signals, 0);
  EXPECT_EQ(counters[4].put_bytes, kLanes * kRounds * kBytes);
  EXPECT_EQ(counters[4].signals, kLanes * kRounds * 2);
  EXPECT_GE(counters[4].puts, kLanes * kRounds * 2);
  EXPECT_EQ(network_.mischief.overtakings != 0, GetParam().reorders);
  rig.CloseAll();
  for (int rank = 0; rank < rig.ranks(); ++rank) EXPECT_THAT(rig.link_errors(rank), IsEmpty());
}

TEST_P(Contract, APutLargerThanAnyBufferArrivesWholeAndAlone) {
  constexpr uint64_t kBytes = (uint64_t{5} << 20) + 48;
  Rig rig({.slot_bytes = uint64_t{6} << 20});
  ASSERT_STARTS(rig, network_.opener());
  InParallel(2, [&](int rank) {
    Send(rig, rank, 1 - rank, kBytes, rank);
    ASSERT_TRUE(rig.Raise(rank, 1 - rank, 1));
    ASSERT_TRUE(rig.AwaitSignal(rank, 1 - rank, 1));
    EXPECT_TRUE(Received(rig, rank, 1 - rank, kBytes, 1 - rank));
    EXPECT_EQ(rig.words(rank, rig.inbox(1 - rank) + kBytes, 8)[0], 0);
  });
}

TEST_P(Contract, SignalsNeitherTearNorFall) {
  // Both halves of the word change with each step, and there are more than a ring holds.
  constexpr uint64_t kStep = 0x1'ffff'fff1;
  constexpr uint64_t kSteps = NetRing::kEntries + 200;
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network_.opener());
  const std::jthread raiser([&] {
    for (uint64_t step = 1; step <= kSteps; ++step) ASSERT_TRUE(rig.Raise(0, 1, step * kStep));
  });
  for (uint64_t seen = 0; seen != kSteps * kStep;) {
    ASSERT_TRUE(rig.AwaitSignal(1, 0, seen + 1));
    const uint64_t next = rig.ReadSignal(1, 0);
    ASSERT_GT(next, seen);
    ASSERT_EQ(next % kStep, 0);
    seen = next;
  }
  ASSERT_TRUE(rig.Raise(0, 1, 5) && rig.Quiet(0));
  EXPECT_EQ(rig.ReadSignal(1, 0), kSteps * kStep);
}

/// The slow peer's puts are on another ring and lane than the one that the quiet is called for.
TEST_P(Contract, QuietFencesEveryRing) {
  Rig rig({.nodes = {1, 4}, .slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network_.unruly_opener());
  for (const int slow : {3, 1}) {
    network_.mischief.stalled_peer = slow;
    for (int peer = 1; peer < rig.ranks(); ++peer) Send(rig, 0, peer, 4096, slow + peer, 1);
    ASSERT_TRUE(rig.Raise(0, slow, 1, 1));
    std::future<bool> quiet = std::async(std::launch::async, [&] { return rig.Quiet(0); });
    EXPECT_EQ(quiet.wait_for(kAWhile), std::future_status::timeout);
    network_.mischief.stalled_peer = -1;
    ASSERT_TRUE(quiet.get());
    for (int peer = 1; peer < rig.ranks(); ++peer) {
      EXPECT_TRUE(Received(rig, peer, 0, 4096, slow + peer, 1));
    }
    EXPECT_EQ(rig.ReadSignal(slow, 0, 1), 1);
  }
}

TEST_P(Contract, NumbersPassTwoToThe32) {
  Rig rig({.slot_bytes = kMinSlotBytes,
           .timeout = absl::Seconds(20),
           .first_entry = (uint64_t{1} << 32) - 20});
  ASSERT_STARTS(rig, network_.opener());
  for (uint64_t value = (uint64_t{1} << 32) - 20; value < (uint64_t{1} << 32) + 20; ++value) {
    Send(rig, 0, 1, 256, value);
    ASSERT_TRUE(rig.Raise(0, 1, value) && rig.Quiet(0));
    ASSERT_EQ(rig.ReadSignal(1, 0), value);
    ASSERT_TRUE(Received(rig, 1, 0, 256, value));
  }
}

TEST_P(Contract, ClosingDeliversWhatWasPostedAndFreesTheWindow) {
  constexpr uint64_t kBytes = uint64_t{1} << 20;
  Rig rig({});
  for (uint64_t life = 1; life <= 2; ++life) {
    ASSERT_STARTS(rig, network_.opener());
    Send(rig, 0, 1, kBytes, life);
    ASSERT_TRUE(rig.Raise(0, 1, life));
    rig.Close(0);
    EXPECT_EQ(rig.ReadSignal(1, 0), life);
    EXPECT_TRUE(Received(rig, 1, 0, kBytes, life));

    Send(rig, 1, 0, 256, life);
    ASSERT_TRUE(rig.Quiet(1));
    EXPECT_FALSE(Received(rig, 0, 1, 256, life));
    rig.Close(1);
  }
}

TEST_P(Contract, AMaskedRankIsSkipped) {
  Rig rig({.nodes = {1, 1, 1}, .slot_bytes = kMinSlotBytes, .masked = {1}});
  ASSERT_STARTS(rig, network_.opener());
  for (const int peer : {1, 2}) Send(rig, 0, peer, 256, peer);
  ASSERT_TRUE(rig.Quiet(0));
  EXPECT_TRUE(Received(rig, 2, 0, 256, 2));
  EXPECT_EQ(rig.transport(0).counters()[1].puts, 0);
  EXPECT_THAT(rig.link_errors(0), IsEmpty());
}

/// Ranks 1 and 5 share a ring, and more goes to the silent one than the ring holds.
TEST_P(Contract, ASilentPeerHoldsUpNoOther) {
  Rig rig({.nodes = {1, 5}, .slot_bytes = kMinSlotBytes, .masked = {2, 3, 4}});
  ASSERT_STARTS(rig, network_.unruly_opener());
  network_.mischief.stalled_peer = 1;
  for (uint64_t put = 0; put < 3 * NetRing::kEntries; ++put) {
    EXPECT_TRUE(rig.Put(0, {0, 1, rig.inbox(0), rig.outbox(1), 16}));
  }
  Send(rig, 0, 5, 4096, 5);
  ASSERT_TRUE(rig.Raise(0, 5, 1) && rig.AwaitSignal(5, 0, 1));
  EXPECT_TRUE(Received(rig, 5, 0, 4096, 5));

  // Once the daemon knows that it is gone, not even a quiet waits for it.
  StoreRelease(rig.view(0).board->gone[0], 1 << 1);
  ASSERT_TRUE(rig.Quiet(0));
  EXPECT_THAT(rig.link_errors(0), IsEmpty());
  network_.mischief.stalled_peer = -1;
}

INSTANTIATE_TEST_SUITE_P(Each, Contract, testing::ValuesIn(Ways()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace expertd::test
