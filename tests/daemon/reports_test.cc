// What a daemon makes of another's report, on states that are made up.

#include "daemon/supervisor/machines/reports.h"

#include <deque>
#include <functional>

#include "daemon/supervisor/machines/epochs.h"
#include "daemon/supervisor/machines/meeting.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

/// Sites 0 and 1 have two ranks each, and site 2 has rank 4. All run, and all know it.
class ReportsTest : public testing::Test {
 protected:
  ReportsTest() {
    v1::Table table;
    table.mutable_terms()->set_policy(v1::POLICY_MASK);
    for (const int site : {0, 0, 1, 1, 2}) {
      if (site == table.sites_size()) table.add_sites();
      table.add_site_of(site);
      table.add_pids(1);
    }
    for (int site = 0; site < 3; ++site) {
      GroupState& state = sites_.emplace_back(table, site, now_);
      for (const int rank : state.own_ranks()) state.SetStage(rank, v1::STAGE_RUNNING);
    }
    for (int site = 0; site < 3; ++site) Trade(site, (site + 1) % 3);
  }

  void Tell(int from, int to) { Merge(sites_[to], MakeReport(sites_[from], to), now_); }
  void Trade(int caller, int callee) {
    Tell(caller, callee);
    Tell(callee, caller);
  }

  /// `site` goes on without `other`, whose daemon does not answer it.
  void WriteOff(int site, int other) {
    GroupState& state = sites_[site];
    state.SetSilence(other, {{now_, "cut"}});
    for (const int rank : state.ranks_of(other)) {
      v1::Finding finding = MakeFinding(Revocation::For(Cause::kTimeout, rank, 0), "");
      finding.set_unheard(true);
      state.Add(finding);
      state.WriteOff(rank);
    }
  }

  void ResetAlone(int site) {
    GroupState& state = sites_[site];
    for (const int rank : state.own_ranks()) state.SetStage(rank, v1::STAGE_WAITING);
    const v1::Epoch next = DueEpoch(state).value_or(v1::Epoch());
    ASSERT_GT(next.number(), state.epoch().number());
    state.Enter(next);
    for (const int rank : state.own_ranks()) state.SetStage(rank, v1::STAGE_RUNNING);
  }

  /// The ranks with which a site goes on, from rank 4 down.
  std::string Side(int site) const { return sites_[site].side().to_string().substr(kMaxRanks - 5); }

  const absl::Time now_ = absl::UnixEpoch();
  std::deque<GroupState> sites_;
};

TEST_F(ReportsTest, AnOlderReportChangesNothing) {
  const v1::Report older = MakeReport(sites_[2], 0);
  sites_[2].SetAbsent(4, v1::STAGE_VACANT, v1::ABSENCE_LEFT, "left");
  Tell(2, 0);
  Merge(sites_[0], older, now_);
  EXPECT_EQ(sites_[0].stage(4), v1::STAGE_VACANT);
}

TEST_F(ReportsTest, ASuccessorIsHeardThoughItsCheckpointIsOlderThanTheLastReport) {
  const v1::Report checkpoint = MakeCheckpoint(sites_[2]);
  for (int i = 0; i < 10; ++i) Tell(2, 0);
  GroupState successor(sites_[2].table(), 2, now_);
  successor.Restore(checkpoint, {});
  successor.SetAbsent(4, v1::STAGE_VACANT, v1::ABSENCE_LEFT, "left");
  Merge(sites_[0], MakeReport(successor, 0), now_);
  EXPECT_EQ(sites_[0].stage(4), v1::STAGE_VACANT);
}

TEST_F(ReportsTest, ADaemonWhosePlaceIsTakenDoesNotSpeakAsItsSuccessor) {
  v1::Site successor;
  successor.set_generation(1);
  sites_[0].Replace(2, successor, now_);
  Trade(0, 2);
  EXPECT_TRUE(sites_[2].superseded());
  EXPECT_EQ(sites_[0].stage(4), v1::STAGE_VACANT);
  EXPECT_FALSE(sites_[0].contact(2).ever_heard);
}

TEST_F(ReportsTest, AWorkerWhoseResetHasFailedCanStillMaskARank) {
  sites_[2].SetAbsent(4, v1::STAGE_OUT, v1::ABSENCE_RESET_FAILED, "has called a reset that failed");
  sites_[2].Add(MakeFinding(Revocation::For(Cause::kMasked, 1, 4), ""));
  Tell(2, 0);
  EXPECT_NE(sites_[0].accusation(1), nullptr);
}

TEST_F(ReportsTest, AMalformedReportIsDroppedWhole) {
  const v1::Finding stray = MakeFinding(Revocation::For(Cause::kLinkDown, 5, 0), "");
  const std::function<void(v1::Report&)> flaws[] = {
      [](auto& report) { report.clear_sites(); },
      [](auto& report) { report.set_site(3); },
      [](auto& report) { report.add_sites()->set_index(-1); },
      [](auto& report) { report.add_ranks()->set_rank(0); },
      [](auto& report) { report.mutable_ranks(0)->add_lanes()->set_waiting_for(5); },
      [](auto& report) { report.mutable_epoch()->add_absent(kMaxRanks); },
      [](auto& report) { report.mutable_orders()->add_barred(-1); },
      [](auto& report) { report.add_slow(5); },
      [&](auto& report) { *report.add_findings() = stray; },
      [&](auto& report) { *report.add_complaints() = stray; },
  };
  sites_[2].SetAbsent(4, v1::STAGE_VACANT, v1::ABSENCE_LEFT, "left");
  for (const auto& flaw : flaws) {
    v1::Report report = MakeReport(sites_[2], 0);
    flaw(report);
    Merge(sites_[0], report, now_);
    EXPECT_EQ(sites_[0].stage(4), v1::STAGE_RUNNING) << report.ShortDebugString();
  }
}

TEST_F(ReportsTest, ALoneRankGivesWayHoweverOftenItHasBeenReset) {
  WriteOff(0, 2);
  for (const int other : {0, 1}) WriteOff(2, other);
  for (int i = 0; i < 3; ++i) ResetAlone(2);
  Trade(2, 0);
  EXPECT_EQ(sites_[2].stage(4), v1::STAGE_OUT);
  EXPECT_EQ(sites_[2].epoch().number(), sites_[0].epoch().number());
  EXPECT_EQ(Side(0), "01111");
  EXPECT_EQ(Side(2), "01111");
}

TEST_F(ReportsTest, ItsAddressForALaterEpochIsNotTakenForOneOfThisEpoch) {
  for (const int other : {0, 1}) WriteOff(2, other);
  ResetAlone(2);
  sites_[2].SetStage(4, v1::STAGE_PREPARED);
  Tell(2, 0);
  EXPECT_TRUE(sites_[0].excluded(4));
  EXPECT_NE(sites_[0].stage(4), v1::STAGE_PREPARED);
}

TEST_F(ReportsTest, ALoneRankGivesWayToAMajorityThatHasNoticedNothing) {
  for (const int other : {0, 1}) WriteOff(2, other);
  Trade(2, 1);
  EXPECT_EQ(sites_[2].stage(4), v1::STAGE_OUT);
  EXPECT_EQ(Side(1), "01111");
}

TEST_F(ReportsTest, OfEqualSidesThatWithTheLowestRankGoesOn) {
  for (const int site : {0, 1}) {
    WriteOff(site, 2);
    WriteOff(site, 1 - site);
  }
  ResetAlone(1);
  Trade(1, 0);
  EXPECT_EQ(Side(0), "00011");
  EXPECT_EQ(Side(1), "00011");
}

TEST_F(ReportsTest, ASideDoesNotWinATieByANodeWhoseLossItHasNotNoticed) {
  WriteOff(0, 1);
  for (const int site : {1, 2}) WriteOff(site, 0);
  Trade(0, 1);
  EXPECT_EQ(Side(1), "11100");
  Trade(0, 2);
  EXPECT_EQ(Side(2), "11100");
  EXPECT_TRUE(sites_[0].excluded(0) && sites_[0].excluded(1));
}

TEST_F(ReportsTest, SidesSettleAlsoIfOneHadMaskedTheOthersRanksBeforeTheCut) {
  for (const int rank : {0, 1}) {
    sites_[1].Add(MakeFinding(Revocation::For(Cause::kMasked, rank, 2), ""));
    sites_[1].WriteOff(rank);
  }
  WriteOff(1, 2);
  WriteOff(0, 1);
  WriteOff(0, 2);
  Trade(0, 1);
  EXPECT_EQ(Side(0), "00011");
  EXPECT_EQ(Side(1), "00011");
}

TEST_F(ReportsTest, AResetOfTheSmallerSideDrawsNoNodeOutOfTheLarger) {
  for (const int site : {1, 2}) {
    WriteOff(0, site);
    WriteOff(site, 0);
  }
  ResetAlone(0);
  for (const int rank : {2, 3}) sites_[1].SetStage(rank, v1::STAGE_WAITING);
  Tell(1, 0);
  for (const int rank : {0, 1}) sites_[0].SetStage(rank, v1::STAGE_WAITING);
  ASSERT_TRUE(sites_[0].asks(2) && RanksAwaited(sites_[0]).empty());
  EXPECT_FALSE(DueEpoch(sites_[0]));
  Trade(0, 1);
  EXPECT_EQ(Side(0), "11100");
  EXPECT_EQ(Side(1), "11100");
}

TEST_F(ReportsTest, ANodeWhoseRanksAreOutStaysWithTheSideThatPrevails) {
  sites_[2].SetAbsent(4, v1::STAGE_OUT, v1::ABSENCE_RESET_FAILED, "has called a reset that failed");
  sites_[2].SetStage(4, v1::STAGE_WAITING);
  WriteOff(0, 1);
  WriteOff(1, 0);
  Trade(0, 2);
  Tell(2, 1);
  ResetAlone(1);
  ASSERT_FALSE(sites_[1].left_out(4));
  Tell(1, 2);
  EXPECT_EQ(sites_[2].epoch().number(), sites_[0].epoch().number());
  EXPECT_EQ(Side(2), "00011");
}

TEST_F(ReportsTest, TheLossOfOneNodeAndTheHangOfARankOnAnotherAreNoPartition) {
  // Site 0 is lost, which site 1 has yet to notice.
  WriteOff(2, 0);
  sites_[2].Add(MakeFinding(Revocation::For(Cause::kTimeout, 3, 4), ""));
  Trade(2, 1);
  EXPECT_FALSE(sites_[1].excluded(4) || sites_[2].excluded(4));
  sites_[1].SetSilence(0, {{now_, "lost"}});
  Trade(2, 1);
  EXPECT_EQ(Side(1), "10100");
  EXPECT_EQ(Side(2), "10100");
}

TEST_F(ReportsTest, OfTwoEpochsThatBeginAtOnceTheLaterMasksNobodyWhomTheEarlierHasCalled) {
  for (GroupState& state : sites_) {
    for (const int rank : state.own_ranks()) state.SetStage(rank, v1::STAGE_WAITING);
  }
  for (int site = 0; site < 3; ++site) Trade(site, (site + 1) % 3);
  // Site 1 takes the lead, as only it knows that the operator has masked the ranks of site 0.
  v1::Orders orders;
  orders.set_stamp(1);
  for (const int rank : {0, 1}) orders.add_barred(rank);
  sites_[1].TakeOrders(orders);
  for (const int site : {0, 1}) sites_[site].Enter(DueEpoch(sites_[site]).value_or(v1::Epoch()));
  ASSERT_GT(sites_[0].epoch().number(), sites_[1].epoch().number());
  sites_[1].SetStage(2, v1::STAGE_PREPARED);
  sites_[1].Edit(2, [](v1::RankReport& own) { own.set_endpoint_address("of the earlier epoch"); });
  Tell(0, 1);
  ASSERT_EQ(sites_[1].epoch().number(), sites_[0].epoch().number());
  EXPECT_FALSE(sites_[1].masked(2) || sites_[1].masked(3));
  EXPECT_EQ(sites_[1].rank(2).endpoint_address(), "");
}

TEST_F(ReportsTest, ARankThatRunsVouchesForALostNodeThatHadConnected) {
  for (const int site : {0, 1}) {
    for (const int rank : sites_[site].own_ranks()) sites_[site].SetStage(rank, v1::STAGE_PREPARED);
    Tell(site, 2);
  }
  sites_[2].SetStage(4, v1::STAGE_CALLED);
  Turn turn{sites_[2], now_};
  Gossip gossip(3);
  Meeting meeting(turn, 4, {Purpose::kJoin, absl::Seconds(1), now_ + absl::Seconds(1)});
  // It prepares, and then connects.
  for (int task = 0; task < 2; ++task) {
    meeting.OnTaskDone(turn, "");
    meeting.Advance(turn, gossip, /*tick=*/true);
  }
  ASSERT_EQ(sites_[2].stage(4), v1::STAGE_CONNECTED);

  // Site 0 is lost when only site 1 has heard that it has connected.
  const uint64_t epoch = sites_[1].epoch().number();
  for (const int rank : {2, 3}) {
    sites_[1].Edit(rank, [&](v1::RankReport& own) { own.set_met(epoch); });
    sites_[1].SetStage(rank, v1::STAGE_RUNNING);
  }
  Tell(1, 2);
  meeting.Advance(turn, gossip, /*tick=*/true);
  EXPECT_EQ(meeting.outcome(), absl::OkStatus());
}

TEST_F(ReportsTest, ASupervisorThatHasStoodStillCountsOnNoNodeThatItHasNotHeardSince) {
  // Site 0 is lost while the supervisor of site 2 is stopped, and site 1 hears from neither.
  WriteOff(1, 0);
  sites_[1].SetSilence(2, {{now_, "stopped"}});
  Merge(sites_[2], MakeReport(sites_[1], 2), now_ + absl::Seconds(3));
  EXPECT_FALSE(sites_[2].excluded(2) || sites_[2].excluded(3));
}

TEST_F(ReportsTest, NorDoesItBeginAnEpochOnReportsThatHaveWaitedInItsSocket) {
  for (GroupState& state : sites_) {
    for (const int rank : state.own_ranks()) state.SetStage(rank, v1::STAGE_WAITING);
  }
  const absl::Time woken = now_ + absl::Seconds(5);
  for (const int site : {1, 2}) Merge(sites_[0], MakeReport(sites_[site], 0), woken);
  EXPECT_FALSE(DueEpoch(sites_[0]));
  const uint64_t changes = sites_[0].changes();
  for (const int site : {1, 2})
    Merge(sites_[0], MakeReport(sites_[site], 0), woken + absl::Milliseconds(300));
  EXPECT_GT(sites_[0].changes(), changes);
  EXPECT_TRUE(DueEpoch(sites_[0]));
}

TEST_F(ReportsTest, NorDoesItTakeTheLossOfSuchANodeForAPartition) {
  WriteOff(2, 1);
  sites_[2].SetSilence(0, {{now_, "stopped"}});
  Merge(sites_[0], MakeReport(sites_[2], 0), now_ + absl::Seconds(3));
  EXPECT_FALSE(sites_[0].excluded(4));
}

TEST_F(ReportsTest, AMinorityIsBelievedAboutAMajorityThatIsReallyLost) {
  for (const int other : {0, 2}) WriteOff(1, other);
  sites_[2].SetAbsent(4, v1::STAGE_OUT, v1::ABSENCE_ENGINE_LOST, "has lost its engine");
  ResetAlone(1);
  sites_[2].SetSilence(0, {{now_, "cut"}});
  Trade(1, 2);
  EXPECT_EQ(sites_[2].epoch().number(), sites_[1].epoch().number());
  EXPECT_EQ(Side(2), "01100");
}

}  // namespace
}  // namespace expertd::test
