// The table "Who is blamed" of docs/operating/recovery.md, row by row, on states that are made up.

#include "daemon/supervisor/machines/blame.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/common/board_page.h"
#include "daemon/supervisor/machines/board_watch.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

constexpr int kNodes = 3;
constexpr int kRanks = 2 * kNodes;
constexpr int64_t kTimeoutMs = 1000;
constexpr uint64_t kDispatch = PackProgress(Op::kDispatch, 7);
constexpr uint64_t kCombine = PackProgress(Op::kCombine, 8);
constexpr uint64_t kNextDispatch = PackProgress(Op::kDispatch, 9);
constexpr uint64_t kReceive = PackProgress(Op::kReceive, 0);

v1::Table TwoRanksOnEachNode() {
  v1::Table table;
  table.mutable_terms()->set_policy(v1::POLICY_MASK);
  for (int node = 0; node < kNodes; ++node) table.add_sites()->set_name(absl::StrCat("n", node));
  for (int rank = 0; rank < kRanks; ++rank) {
    table.add_site_of(rank / 2);
    table.add_pids(100 + rank);
  }
  return table;
}

std::string Words(const v1::Finding& finding) {
  const Fault fault = FaultOf(finding);
  const char* what = fault.cause == Cause::kTimeout        ? "rank"
                     : fault.cause == Cause::kLinkDown     ? "the link to"
                     : fault.cause == Cause::kEngineSilent ? "the engine of"
                                                           : "something else of";
  return absl::StrCat(fault.subject, " blames ", what, " ", fault.rank);
}

/// All ranks run, and have lately been busy. All reports are fresh.
class BlameTest : public testing::Test {
 protected:
  BlameTest() {
    for (int number = 0; number < kRanks; ++number) {
      state_.SetStage(number, v1::STAGE_RUNNING);
      rank(number).set_timeout_ms(kTimeoutMs);
      for (int index = 0; index < kLanes; ++index) rank(number).add_lanes();
    }
  }

  v1::RankReport& rank(int number) { return state_.readings(number); }
  v1::LaneReport& lane(int number, int index = 0) { return *rank(number).mutable_lanes(index); }

  v1::LaneReport& Wait(int waiter, int peer, uint64_t operation, int index = 0) {
    lane(waiter, index).set_posted(operation);
    lane(waiter, index).set_waiting_for(peer);
    lane(waiter, index).set_waited_ms(kTimeoutMs);
    return lane(waiter, index);
  }

  void Stop(int number, int64_t since_ms) {
    rank(number).set_stopped_ms(since_ms);
    state_.NoteSetbacks(now_);
  }

  void Finish(int number, uint64_t operation) {
    lane(number).set_finished(operation);
    lane(number).set_finished_ms(kTimeoutMs);
  }

  /// Rank 0 waits for its relay 1, that for the source 2, and that, an operation later, for rank 0.
  void WaitInACircleThroughARelay() {
    Wait(0, 1, kCombine);
    Wait(1, 2, kDispatch);
    Wait(2, 0, kNextDispatch);
  }

  /// What is concluded from all waits.
  std::string Verdicts() const {
    std::vector<std::string> verdicts;
    for (int number = 0; number < kRanks; ++number) {
      for (int index = 0; index < kLanes; ++index) {
        if (const auto finding = Judge(state_, number, index, now_))
          verdicts.push_back(Words(*finding));
      }
    }
    return absl::StrJoin(verdicts, "; ");
  }

  void Complain(int finder, int peer) {
    std::vector<v1::Finding> complaints = state_.contact(state_.site_of(finder)).complaints;
    complaints.push_back(MakeFinding(Revocation::For(Cause::kLinkDown, peer, finder), ""));
    state_.SetComplaints(state_.site_of(finder), complaints);
  }

  std::vector<int> MaskedForComplaints() const {
    std::vector<int> ranks;
    for (const v1::Finding& finding : ResolveComplaints(state_).findings)
      ranks.push_back(FaultOf(finding).rank);
    return ranks;
  }

  absl::Time now_ = absl::UnixEpoch();
  GroupState state_{TwoRanksOnEachNode(), 0, now_};
};

TEST_F(BlameTest, ARankThatHasWaitedForNobodyForATimeoutIsAtFault) {
  rank(1).set_idle_ms(kTimeoutMs);
  Wait(0, 1, kDispatch).set_waited_ms(kTimeoutMs - 1);
  EXPECT_EQ(Verdicts(), "");
  Wait(0, 1, kDispatch);
  EXPECT_EQ(Verdicts(), "0 blames rank 1");
}

TEST_F(BlameTest, SoIsOneThatStandsStillInAWait) {
  ASSERT_OK_AND_ASSIGN(const Fd file, BoardPage::CreateFile());
  ASSERT_OK_AND_ASSIGN(const BoardPage page, BoardPage::Map(file.get()));
  page.SetTimeout(absl::Milliseconds(kTimeoutMs));
  Board::Lane& on_board = page.board().lanes[0];
  on_board = {.posted = kDispatch, .waiting_for = 2 + 1};
  BoardWatch watch(now_);
  Wait(0, 1, kDispatch);
  const auto pass_a_timeout = [&](bool runs) {
    for (int64_t ms = 0; ms < kTimeoutMs; ms += 10) {
      if (runs) on_board.waited_ns += 10'000'000;
      BoardSample sample = BoardSample::Of(page.board());
      sample.timeout = page.timeout();
      watch.Take(sample, kRanks, now_ += absl::Milliseconds(10), rank(1));
    }
  };
  pass_a_timeout(/*runs=*/true);
  EXPECT_EQ(ChainOf(state_, 0, 0), (std::vector{1, 2}));
  EXPECT_EQ(Verdicts(), "");
  pass_a_timeout(/*runs=*/false);
  EXPECT_EQ(Verdicts(), "0 blames rank 1");
}

TEST_F(BlameTest, ARankThatWaitsOnEitherLaneLeadsToTheCulprit) {
  for (const int idle : {1, 4}) rank(idle).set_idle_ms(kTimeoutMs);
  Wait(0, 1, kDispatch);
  Wait(1, 4, kCombine, /*index=*/1);
  EXPECT_EQ(Verdicts(), "1 blames rank 4");
}

TEST_F(BlameTest, ARankThatHasLatelyWaitedIsNotAtFault) {
  Wait(0, 1, kDispatch);
  rank(1).set_idle_ms(kTimeoutMs * 9 / 10);
  EXPECT_EQ(Verdicts(), "");
}

TEST_F(BlameTest, AnOldReportIsNoEvidence) {
  Wait(0, 2, kDispatch);
  rank(2).set_idle_ms(kTimeoutMs);
  EXPECT_EQ(Verdicts(), "0 blames rank 2");
  now_ += absl::Seconds(1);
  EXPECT_EQ(Verdicts(), "");
}

TEST_F(BlameTest, WhatAnotherNodeHasSentLongAgoIsTheLinksToDeliver) {
  Wait(0, 2, kCombine);
  Finish(2, kDispatch);
  EXPECT_EQ(Verdicts(), "");
  Finish(2, kCombine);
  EXPECT_EQ(Verdicts(), "0 blames the link to 2");
  lane(2).set_finished_ms(kTimeoutMs / 10);
  EXPECT_EQ(Verdicts(), "");
}

TEST_F(BlameTest, NoLinkIsBlamedWithinANodeOrForAMessageThatWasNeverSent) {
  Finish(1, kCombine);
  Wait(0, 1, kCombine);
  Wait(2, 1, kReceive);
  EXPECT_EQ(Verdicts(), "");
}

TEST_F(BlameTest, TwoNodesThatWaitForEachOtherInOneOperationBlameTheLink) {
  Wait(0, 2, kDispatch);
  Wait(2, 0, kDispatch).set_waited_ms(kTimeoutMs - 1);
  EXPECT_EQ(Verdicts(), "");
  Wait(2, 0, kDispatch);
  EXPECT_EQ(Verdicts(), "0 blames the link to 2; 2 blames the link to 0");
}

TEST_F(BlameTest, AStoppedEngineAtEitherEndClearsTheLink) {
  Wait(0, 2, kDispatch);
  Finish(2, kDispatch);
  for (const int end : {0, 2}) {
    rank(end).set_engine_stopped(true);
    EXPECT_EQ(Verdicts(), absl::StrCat("0 blames the engine of ", end));
    rank(end).set_engine_stopped(false);
  }
}

TEST_F(BlameTest, InACircleOfDifferentOperationsTheLowestRankBlamesTheNext) {
  WaitInACircleThroughARelay();
  Wait(4, 2, kCombine);
  EXPECT_EQ(Verdicts(), "0 blames rank 1");
  lane(2).set_waited_ms(kTimeoutMs - 1);
  EXPECT_EQ(Verdicts(), "");
}

TEST_F(BlameTest, ACircleThatALinkHasClosedIsTheLinksAlone) {
  WaitInACircleThroughARelay();
  Finish(2, kCombine);
  EXPECT_EQ(Verdicts(), "1 blames the link to 2");
}

TEST_F(BlameTest, ACircleThatAStoppedEngineHasClosedBlamesNoRank) {
  WaitInACircleThroughARelay();
  rank(2).set_engine_stopped(true);
  EXPECT_EQ(Verdicts(), "");
  Finish(2, kCombine);
  EXPECT_EQ(Verdicts(), "1 blames the engine of 2");
}

TEST_F(BlameTest, ACircleThatAMaskIsAboutToOpenBlamesNobodyElse) {
  WaitInACircleThroughARelay();
  ASSERT_TRUE(state_.Add(MakeFinding(Revocation::For(Cause::kLinkDown, 2, 1), "")));
  EXPECT_EQ(Verdicts(), "");
}

TEST_F(BlameTest, ASilentDaemonsRankIsBlamedWhateverItWasLastDoing) {
  Wait(0, 2, kDispatch);
  Wait(2, 4, kDispatch).set_waited_ms(1);
  state_.SetSilence(1, {{now_, "it is out"}});
  now_ += absl::Seconds(1);
  EXPECT_EQ(Verdicts(), "0 blames rank 2");
  EXPECT_EQ(Judge(state_, 0, 0, now_).value_or(v1::Finding()).detail(),
            "the daemon of rank 2 (node n1, pid 102) does not answer: it is out");
}

TEST_F(BlameTest, RanksThatHaveNotPostedAreLateFromTheOperationsFirstWait) {
  rank(1).set_idle_ms(kTimeoutMs);
  Wait(0, 1, kCombine).set_waited_ms(1);
  lane(0).set_held_ms(kTimeoutMs);
  lane(1).set_posted(kDispatch);
  EXPECT_EQ(Verdicts(), "0 blames rank 1");
  lane(1).set_posted(kCombine);
  EXPECT_EQ(Verdicts(), "");
}

TEST_F(BlameTest, AStoppedRankGoesBeforeOneThatItMayHoldUp) {
  rank(1).set_idle_ms(kTimeoutMs);
  Wait(0, 1, kDispatch);
  Stop(4, kTimeoutMs / 2);
  EXPECT_EQ(Verdicts(), "");
  Stop(4, kTimeoutMs);
  EXPECT_EQ(Verdicts(), "0 blames rank 4");

  ASSERT_TRUE(state_.Add(Judge(state_, 0, 0, now_).value_or(v1::Finding())));
  EXPECT_EQ(Verdicts(), "");
  now_ += absl::Milliseconds(kTimeoutMs / 2);
  lane(0).set_waited_ms(kTimeoutMs * 3 / 2);
  EXPECT_EQ(Verdicts(), "0 blames rank 1");
  EXPECT_TRUE(Judge(state_, 0, 0, now_).value_or(v1::Finding()).bystander());
}

TEST_F(BlameTest, AStopExcusesNoRankThatWasLateLongBefore) {
  rank(0).set_timeout_ms(10 * kTimeoutMs);
  rank(1).set_idle_ms(10 * kTimeoutMs);
  Wait(0, 1, kDispatch).set_waited_ms(10 * kTimeoutMs);
  Stop(4, kTimeoutMs);
  EXPECT_EQ(Verdicts(), "0 blames rank 1");
  EXPECT_FALSE(Judge(state_, 0, 0, now_).value_or(v1::Finding()).bystander());
}

TEST_F(BlameTest, AGroupThatRegroupsIsImpatientOnlyJustAfterALoss) {
  v1::Table table = TwoRanksOnEachNode();
  table.mutable_terms()->set_regroup_ms(100);
  GroupState state(table, 0, now_);
  for (int number = 0; number < kRanks; ++number) state.SetStage(number, v1::STAGE_RUNNING);
  Wait(0, 1, kDispatch).set_waited_ms(100);
  state.readings(0) = rank(0);
  state.readings(1).set_idle_ms(kTimeoutMs);
  const auto sets_aside = [&](absl::Duration later) {
    return Judge(state, 0, 0, now_ + later).value_or(v1::Finding()).bystander();
  };
  state.SetAbsent(5, v1::STAGE_VACANT, v1::ABSENCE_LEFT, "left");
  state.NoteSetbacks(now_);
  EXPECT_FALSE(sets_aside(absl::Seconds(1)));
  state.SetAbsent(4, v1::STAGE_VACANT, v1::ABSENCE_WORKER_LOST, "died");
  state.NoteSetbacks(now_);
  EXPECT_FALSE(sets_aside(absl::Milliseconds(99)));
  EXPECT_TRUE(sets_aside(absl::Milliseconds(100)));
  EXPECT_FALSE(sets_aside(absl::Seconds(11)));
}

TEST_F(BlameTest, OfAFailedLinkTheEndThatHasLostMorePeersIsMasked) {
  Complain(0, 2);
  Complain(2, 0);
  EXPECT_EQ(MaskedForComplaints().size(), 1);
  EXPECT_TRUE(ResolveComplaints(state_).doubtful);
  Complain(4, 0);
  Complain(1, 3);
  EXPECT_EQ(MaskedForComplaints(), (std::vector{0, 1}));
  EXPECT_FALSE(ResolveComplaints(state_).doubtful);
}

TEST_F(BlameTest, ACutBetweenTwoNodesCostsTheRanksOfOnlyOne) {
  Complain(0, 2);
  Complain(0, 3);
  Complain(1, 3);
  EXPECT_EQ(MaskedForComplaints(), (std::vector{2, 3}));
}

TEST_F(BlameTest, LaterRoundsForTheSameTwoNodesKeepToTheFirstChoiceWithoutDoubt) {
  state_.Add(MakeFinding(Revocation::For(Cause::kLinkDown, 0, 2), ""));
  Complain(1, 3);
  EXPECT_EQ(MaskedForComplaints(), std::vector{1});
  EXPECT_FALSE(ResolveComplaints(state_).doubtful);
}

TEST_F(BlameTest, OrTheEndWhoseEngineIsStopped) {
  Complain(0, 2);
  rank(0).set_engine_stopped(true);
  EXPECT_EQ(MaskedForComplaints(), std::vector{0});
  EXPECT_FALSE(ResolveComplaints(state_).doubtful);
}

}  // namespace
}  // namespace expertd::test
