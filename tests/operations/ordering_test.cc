// Operations in flight together: halves, lanes, threads, live handles and barriers.
#include <deque>
#include <thread>

#include "absl/time/clock.h"
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

constexpr absl::Duration kDelay = absl::Milliseconds(30);

void SplitAndFusedCallsMix(Rank& rank, expertd_layout layout) {
  for (const int tokens : {kMaxRawTokens, 50}) {
    for (const int splitters : {0b111, 0b010, 0b101}) {
      EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, layout, splitters, tokens),
                            {.memory = kMemories[splitters % 2],
                             .split = (splitters >> rank.id() & 1) != 0,
                             .clobber = true}));
    }
  }
}

/// Each rank's send half runs to its end before the next rank issues anything.
void SendInTurn(Rank& rank, Call& call) {
  for (int turn = 0; turn < rank.ranks(); ++turn) {
    if (turn == rank.id()) {
      EXPECT_OK(call.Issue(EXPERTD_PHASE_SEND));
      EXPECT_OK(rank.Quiet());
    }
    EXPECT_TRUE(rank.worker().Meet());
  }
  EXPECT_OK(call.Issue(EXPERTD_PHASE_RECEIVE));
  EXPECT_OK(rank.Quiet());
  EXPECT_OK(call.Verify());
}

void ASendHalfWaitsForNobody(Rank& rank, expertd_layout layout) {
  Dispatch dispatch(rank, SmallBatch(rank, layout), {.memory = Memory::kHeap, .clobber = true});
  Combine combine(dispatch);
  SendInTurn(rank, dispatch);
  SendInTurn(rank, combine);
}

void ThreeDispatchesWithOneRankSlow(Rank& rank, expertd_layout layout) {
  std::deque<Dispatch> dispatches;
  for (int i = 0; i < 3; ++i) {
    dispatches.emplace_back(rank, SmallBatch(rank, layout, i, 10 + 10 * i),
                            Options{.memory = kMemories[i % 2], .clobber = true});
  }
  for (Dispatch& dispatch : dispatches) {
    // Slow between its halves, this rank leaves its peers' rows unread while they go ahead.
    const bool slow = rank.id() == 1;
    EXPECT_OK(dispatch.Issue(slow ? EXPERTD_PHASE_SEND : EXPERTD_PHASE_BOTH));
    if (!slow) continue;
    absl::SleepFor(kDelay);
    EXPECT_OK(dispatch.Issue(EXPERTD_PHASE_RECEIVE));
  }
  EXPECT_OK(rank.Quiet());
  for (Dispatch& dispatch : dispatches) EXPECT_OK(dispatch.Verify());
  for (int i = 2; i >= 0; --i) {
    if (rank.id() == i) absl::SleepFor(kDelay);
    EXPECT_OK(Combine(dispatches[i]).Run());
  }
}

void LanesOverlap(Rank& rank, expertd_layout layout) {
  Dispatch first(rank, SmallBatch(rank, layout, 1), {.lane = 0});
  Dispatch second(rank, SmallBatch(rank, layout, 2, 9), {.lane = 1});
  Combine first_back(first);
  Combine second_back(second);
  // Lanes are ordered apart, so ranks need not agree on which goes first.
  const auto overlap = [&](std::array<Call*, 2> calls) {
    if (rank.id() % 2 == 1) std::swap(calls[0], calls[1]);
    for (const auto phase : {EXPERTD_PHASE_SEND, EXPERTD_PHASE_RECEIVE}) {
      for (Call* call : calls) EXPECT_OK(call->Issue(phase));
    }
    for (Call* call : calls) EXPECT_OK(call->Verify());
  };
  overlap({&first, &second});
  overlap({&first_back, &second_back});
  EXPECT_OK(Combine(first, first.batch(), {.lane = 1}).Run()) << "a handle is tied to no lane";
}

void TwoThreads(Rank& rank) {
  // Both kinds of memory come into being before any kernel waits for a peer.
  for (const Memory memory : {Memory::kOutside, Memory::kHeap}) EXPECT_OK(rank.Take(memory, 1));
  const auto run = [&](int lane) {
    for (int step = 0; step < 8; ++step) {
      EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, kLayouts[(step + lane) % 2], 2 * step + lane),
                            {.memory = kMemories[step / 4], .lane = lane, .split = step % 3 == 0}));
    }
  };
  const std::jthread other(run, 1);
  run(0);
}

std::vector<uint8_t> HandleOf(const Dispatch& dispatch) {
  std::vector<uint8_t> bytes(dispatch.handle_bytes());
  EXPECT_OK(dispatch.rank().Copy(bytes.data(), dispatch.args().handle, bytes.size()));
  return bytes;
}

void AHandleIsReused(Rank& rank, expertd_layout layout) {
  for (const int tokens : {12, kMaxPushedTokens + 9}) {
    Batch batch = BatchOf({.layout = layout, .hidden = 72, .experts = 7, .topk = 4},
                          UpTo(rank, tokens), Routing::kRagged);
    Dispatch routed(rank, batch);
    EXPECT_OK(routed.Run());
    const std::vector<uint8_t> handle = HandleOf(routed);
    for (const auto format : {EXPERTD_FORMAT_BF16, EXPERTD_FORMAT_CAST_FP8}) {
      ++batch.seed;
      batch.shape.format = format;
      batch.shape.hidden += 64;
      Dispatch again(rank, batch, {.memory = kMemories[rank.id() % 2], .split = format != 0},
                     &routed);
      EXPECT_OK(again.Run());
      EXPECT_OK(Combine(again).Run());
    }
    EXPECT_TRUE(HandleOf(routed) == handle);
  }
}

/// The late rank cannot start its sleep before every rank has read the clock.
void ABarrierWaitsForTheLastRank(Rank& rank) {
  const auto now = [] { return absl::GetCurrentTimeNanos(); };
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t before = now();
    EXPECT_TRUE(rank.worker().Meet());
    if (rank.id() == lane) absl::SleepFor(2 * kDelay);
    EXPECT_OK(rank.group().Barrier(rank.launch(lane)));
    EXPECT_OK(rank.Quiet(lane));
    EXPECT_GE(absl::Nanoseconds(now() - before), kDelay);
  }
}

void APingInvolvesNoPeer(Rank& rank) {
  for (int i = 0; i < 2 * rank.id(); ++i) EXPECT_OK(rank.group().Ping(rank.launch()));
  EXPECT_OK(rank.Quiet());
  EXPECT_TRUE(rank.worker().Meet());
  EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN)));
}

void RanksUseDifferentSmCounts(Rank& rank, expertd_layout layout) {
  for (int step = 0; step < 2; ++step) {
    EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, layout, step, 60),
                          {.memory = kMemories[step], .sms = 1 + (rank.id() + step) % 3 * 3}));
  }
}

TEST_P(Operations, Ordering) {
  RunCases({.ranks = 3},
           {CASE(SplitAndFusedCallsMix), CASE(ASendHalfWaitsForNobody),
            CASE(ThreeDispatchesWithOneRankSlow), CASE(LanesOverlap), CASE(TwoThreads),
            CASE(AHandleIsReused), CASE(ABarrierWaitsForTheLastRank), CASE(APingInvolvesNoPeer),
            CASE(RanksUseDifferentSmCounts)});
}

TEST_P(Operations, KernelsThatParkAfterEveryCommand) {
  RunCases({.ranks = 3, .park_after_us = -1},
           {CASE(SplitAndFusedCallsMix), CASE(LanesOverlap), CASE(TwoThreads)});
}

TEST_P(Operations, KernelsThatStayResident) {
  RunCases({.ranks = 2, .park_after_us = 5'000'000},
           {CASE(ThreeDispatchesWithOneRankSlow), CASE(APingInvolvesNoPeer)});
}

TEST_P(Long, HundredsOfLiveHandles) {
  RunGroups(GetParam(), {{.ranks = 2}}, [](Rank& rank) {
    constexpr int kHandles = 300;
    std::deque<Dispatch> dispatches;
    for (int i = 0; i < kHandles; ++i) {
      dispatches.emplace_back(rank, SmallBatch(rank, kLayouts[i % 2], i, 1 + i % 23));
    }
    for (Dispatch& dispatch : dispatches) EXPECT_OK(dispatch.Issue());
    EXPECT_OK(rank.Quiet());
    for (int i = 0; i < kHandles; ++i) {
      Dispatch& dispatch = dispatches[i * 7 % kHandles];
      EXPECT_OK(dispatch.Verify());
      EXPECT_OK(Combine(dispatch).Run());
    }
  });
}

}  // namespace
}  // namespace expertd::test
