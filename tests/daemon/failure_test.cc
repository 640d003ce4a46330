#include <csignal>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/abi/board.h"
#include "proto/fd_socket.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"

namespace expertd::test {
namespace {

/// Longer than any test may take, so that no timeout can pass for the prompt error that is wanted.
constexpr char kPatient[] = "timeout_ms: 3600000";

class FailureTest : public PlacedTest {
 protected:
  static std::string Mapping() {
    return Placed(absl::StrCat("protocol_version: ", kProtocolVersion));
  }

  bool WaitsFor(int rank, int peer) const {
    return Eventually([&] {
      const v1::LaneStatus lane = StatusOfRank("g", rank).lanes(0);
      return lane.has_waiting_for() && lane.waiting_for() == peer;
    });
  }

  static Abort AbortOf(const GroupFds& fds) {
    Abort abort{};
    EXPECT_EQ(pread(fds.board.get(), &abort, sizeof abort, offsetof(Board, abort)), sizeof abort);
    return abort;
  }
};
EXPERTD_IN_BOTH_PLACEMENTS(FailureTest);

TEST_P(FailureTest, ATimeoutIsDataThatIsReportedOnce) {
  ASSERT_OK_AND_ASSIGN(const auto ranks,
                       JoinAll("g", 2, Placed("timeout_ms: 1000 first_sequence: 41")));
  ASSERT_OK_AND_ASSIGN(
      const auto kept,
      ranks[0].Call<v1::LaunchRequest>(
          "command { operation: OPERATION_BARRIER lane: 1 } wait: true keep_failure: true"));
  EXPECT_FALSE(kept.has_failure());

  ASSERT_OK_AND_ASSIGN(const auto quiet, ranks[0].Call<v1::QuietRequest>());
  const v1::Failure& failure = quiet.failure();
  EXPECT_EQ(static_cast<Code>(failure.code()), Code::kDeadlineExceeded);
  EXPECT_EQ(failure.operation(), v1::OPERATION_BARRIER);
  EXPECT_EQ(failure.lane(), 1);
  EXPECT_EQ(failure.sequence(), 41);
  EXPECT_EQ(failure.rank(), 1);
  ASSERT_OK_AND_ASSIGN(const auto again, ranks[0].Call<v1::QuietRequest>());
  EXPECT_FALSE(again.has_failure());

  const v1::RankStatus status = StatusOfRank("g", 0);
  EXPECT_EQ(status.last_failure().message(), failure.message());
  EXPECT_EQ(status.lanes(1).operation(), v1::OPERATION_BARRIER);
  EXPECT_EQ(status.lanes(1).sequence(), 41);
}

TEST_P(FailureTest, PeersLearnOfADeadWorker) {
  const Program worker({ProgramPath("idle_worker"), socket(), TextOf(JoinOf("g", 1, 2, Placed()))});
  ASSERT_OK_AND_ASSIGN(const Rank rank, Join(JoinOf("g", 0, 2, Placed(kPatient))));
  ASSERT_TRUE(Reaches("g", 1, v1::RANK_STATE_ACTIVE));
  const pid_t engine = StatusOfRank("g", 1).engine_pid();
  ASSERT_OK(rank.Call<v1::LaunchRequest>("command { operation: OPERATION_BARRIER }"));
  ASSERT_TRUE(WaitsFor(0, 1));

  kill(worker.pid(), SIGKILL);
  ASSERT_OK_AND_ASSIGN(const auto quiet, rank.Call<v1::QuietRequest>());
  EXPECT_EQ(quiet.failure().rank(), 1);
  EXPECT_TRUE(absl::StrContains(quiet.failure().message(), absl::StrCat("pid ", worker.pid())))
      << quiet.failure().message();
  EXPECT_EQ(StatusOfRank("g", 1).state(), v1::RANK_STATE_LEFT);
  EXPECT_TRUE(Eventually([&] { return !IsRunning(engine); }));
}

TEST_P(FailureTest, AWorkerThatDiesInItsJoinFreesItsRank) {
  const Program worker(
      {ProgramPath("idle_worker"), socket(), TextOf(JoinOf("g", 1, 2, Placed(kPatient)))});
  ASSERT_TRUE(Reaches("g", 1, v1::RANK_STATE_JOINING));
  kill(worker.pid(), SIGKILL);
  ASSERT_TRUE(Eventually([&] { return Status().groups().empty(); }));
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 2, Placed()));
  EXPECT_TRUE(Meet(ranks));
}

/// The worker's child keeps the daemon from noticing the death until the test lets it.
TEST_P(FailureTest, ADeadWorkersRankIsFreeAlthoughItsChildHoldsTheConnection) {
  // One rank is a group at once, and one of two is a group that forms.
  for (const int ranks : {1, 2}) {
    const std::string group = absl::StrCat("of ", ranks);
    Program worker(
        {ProgramPath("idle_worker"), socket(), TextOf(JoinOf(group, 0, ranks, Placed(kPatient)))});
    ASSERT_TRUE(Reaches(group, 0, ranks == 1 ? v1::RANK_STATE_ACTIVE : v1::RANK_STATE_JOINING));
    const auto join = [&](const std::string& text) {
      return StartJoin(JoinOf(group, 0, ranks, Placed(text)));
    };
    EXPECT_TRUE(Fails(join("").get(), Code::kAlreadyExists));

    const absl::Cleanup kill_child = [family = -worker.pid()] { kill(family, SIGKILL); };
    kill(worker.pid(), SIGUSR1);
    ASSERT_OK(worker.Wait());
    EXPECT_OK(join("ranks: 1").get());
  }
}

TEST_P(FailureTest, WorkerAndPeersLearnOfADeadEngine) {
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 2, absl::StrCat(Mapping(), " ", kPatient)));
  ASSERT_OK_AND_ASSIGN(const auto others, JoinAll("other", 2, Placed()));
  ASSERT_OK_AND_ASSIGN(const GroupFds fds, FetchGroupFds(socket(), ranks[1].joined.fd_token()));
  const pid_t engine = StatusOfRank("g", 1).engine_pid();
  ASSERT_GT(engine, 0);
  kill(engine, SIGKILL);

  ASSERT_OK_AND_ASSIGN(const auto barrier, ranks[0].Call<v1::BarrierRequest>());
  EXPECT_EQ(barrier.failure().rank(), 1);
  EXPECT_TRUE(Fails(ranks[1].Call<v1::BarrierRequest>(), Code::kUnavailable, {"engine of rank 1"}));
  EXPECT_EQ(AbortOf(fds), Abort::kEngineLost);
  EXPECT_EQ(StatusOfRank("g", 1).state(), v1::RANK_STATE_ENGINE_LOST);
  EXPECT_TRUE(Meet(others));
  for (const Rank& rank : ranks) EXPECT_OK(rank.Call<v1::LeaveRequest>());
  EXPECT_EQ(Status().groups_size(), 1);
}

TEST_P(FailureTest, LeavingCancelsTheRanksOperations) {
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 2, Placed(kPatient)));
  auto barrier =
      std::async(std::launch::async, [&] { return ranks[0].Call<v1::BarrierRequest>(); });
  ASSERT_TRUE(WaitsFor(0, 1));
  EXPECT_OK(ranks[0].Call<v1::LeaveRequest>());
  ASSERT_OK_AND_ASSIGN(const auto ended, barrier.get());
  EXPECT_EQ(static_cast<Code>(ended.failure().code()), Code::kCancelled);
}

TEST_P(FailureTest, EnginesEndWhenTheSupervisorDiesAndNoOtherComes) {
  Restart({"--adopt-within", "200ms"});
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 2, absl::StrCat(Mapping(), " ", kPatient)));
  ASSERT_OK_AND_ASSIGN(const GroupFds fds, FetchGroupFds(socket(), ranks[0].joined.fd_token()));
  ASSERT_OK(ranks[0].Call<v1::LaunchRequest>("command { operation: OPERATION_BARRIER }"));
  const pid_t engine = StatusOfRank("g", 0).engine_pid();
  kill(daemon_->pid(), SIGKILL);
  EXPECT_TRUE(Eventually([&] { return !IsRunning(engine); }));
  EXPECT_EQ(AbortOf(fds), Abort::kEngineLost);
  EXPECT_FALSE(daemon_->Stop().ok());
}

TEST_P(FailureTest, GarbageOnABoardHarmsNoOtherGroup) {
  ASSERT_OK_AND_ASSIGN(const auto others, JoinAll("other", 2, Placed()));
  ASSERT_OK_AND_ASSIGN(const Rank rank, Join(JoinOf("g", 0, 1, Mapping())));
  ASSERT_OK_AND_ASSIGN(const GroupFds fds, FetchGroupFds(socket(), rank.joined.fd_token()));
  std::mt19937_64 random(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<uint64_t> words(kBoardBytes / sizeof(uint64_t));
    for (uint64_t& word : words) word = random() >> (random() % 64);
    ASSERT_EQ(pwrite(fds.board.get(), words.data(), kBoardBytes, 0), kBoardBytes);
    ASSERT_EQ(Status().groups_size(), 2);
    ASSERT_OK(rank.Call<v1::QuietRequest>());
  }
  EXPECT_OK(rank.Call<v1::LeaveRequest>());
  EXPECT_TRUE(Meet(others));
}

}  // namespace
}  // namespace expertd::test
