// Daemons whose wall clocks are wrong, or are set while they run.

#include <csignal>

#include "absl/strings/match.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"
#include "tests/support/cluster.h"
#include "tests/support/wall_clock.h"

namespace expertd::test {
namespace {

/// Two daemons, of which the second has the clock. The parameter is its step in hours.
class ClockTest : public DaemonTest, public testing::WithParamInterface<int> {
 protected:
  void SetUp() override {}
  void TearDown() override {
    if (cluster_ == nullptr) return;
    EXPECT_OK(cluster_->Stop());
    if (HasFailure()) ADD_FAILURE() << cluster_->Log();
  }

  absl::Status Begin() {
    const auto prefix = [this](int node) {
      return node == 1 ? clock_.Prefix() : std::vector<std::string>();
    };
    EXPERTD_ASSIGN_OR_RETURN(
        cluster_, Cluster::Start(2, {.flags = {"--adopt-within", "1m"}, .prefix = prefix}));
    return absl::OkStatus();
  }
  void Step() { clock_.Step(absl::Hours(GetParam())); }

  absl::StatusOr<std::vector<Rank>> Form(const std::string& group) const {
    std::vector<Rank> ranks(2);
    const auto join = [&](int rank) {
      ranks[rank].stub = std::make_unique<Stub>(cluster_->node(rank).socket());
      return ranks[rank].stub->Call(JoinOf(group, rank, 2));
    };
    auto other = std::async(std::launch::async, join, 1);
    EXPERTD_ASSIGN_OR_RETURN(ranks[0].joined, join(0));
    EXPERTD_ASSIGN_OR_RETURN(ranks[1].joined, other.get());
    return ranks;
  }

  /// Whether `node` comes to hear from the other daemon, or to miss it.
  bool Finds(int node, bool in_touch) const {
    return Eventually([&] {
      const auto status = Stub(cluster_->node(node).socket()).Call(v1::StatusRequest());
      return status.ok() && status->groups_size() != 0 &&
             status->groups(0).nodes(1 - node).unreachable().empty() == in_touch;
    });
  }

  WallClock clock_;
  std::unique_ptr<Cluster> cluster_;
};

INSTANTIATE_TEST_SUITE_P(, ClockTest, testing::Values(-2, 2),
                         [](const auto& test) { return test.param < 0 ? "back" : "forward"; });

TEST_P(ClockTest, TheTestsClockSetsWhatProgramsRead) {
  Step();
  std::vector<std::string> words = clock_.Prefix();
  words.insert(words.end(), {"date", "+%s"});
  Program date(words);
  ASSERT_OK(date.Wait());
  const absl::Duration lead = absl::FromUnixSeconds(std::stoll(date.Output())) - absl::Now();
  EXPECT_NEAR(absl::ToDoubleHours(lead), GetParam(), 0.1);
}

TEST_P(ClockTest, DaemonsWhoseClocksDifferFormGroups) {
  Step();
  ASSERT_OK(Begin());
  ASSERT_OK_AND_ASSIGN(const auto ranks, Form("g"));
  EXPECT_TRUE(Meet(ranks));
  EXPECT_TRUE(Finds(0, true) && Finds(1, true));
}

TEST_P(ClockTest, ASilentPeerIsMissedAndFoundAgainAfterAStep) {
  ASSERT_OK(Begin());
  ASSERT_OK_AND_ASSIGN(const auto ranks, Form("g"));
  Step();
  // The engine of a rank that is leaving when its supervisor dies waits out --adopt-within.
  ASSERT_OK_AND_ASSIGN(const auto later, Form("later"));
  kill(cluster_->node(0).pid(), SIGSTOP);
  EXPECT_TRUE(Finds(1, false));
  cluster_->node(0).Kill();
  ASSERT_OK(cluster_->Restart(0));
  EXPECT_TRUE(Finds(0, true) && Finds(1, true));
  EXPECT_OK(Form("last"));
}

TEST_P(ClockTest, EnginesWaitForASuccessorThroughAStep) {
  ASSERT_OK(Begin());
  ASSERT_OK_AND_ASSIGN(const auto ranks, Form("g"));
  cluster_->node(1).Kill();
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(cluster_->Log(), "supervisor is gone"); }));
  Step();
  ASSERT_TRUE(Finds(0, false));
  // The engine looks at the time several times in this.
  absl::SleepFor(absl::Milliseconds(300));
  ASSERT_OK(cluster_->Restart(1));
  EXPECT_TRUE(Finds(0, true) && Finds(1, true));
}

}  // namespace
}  // namespace expertd::test
