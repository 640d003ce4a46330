// One rank's trouble holds others up outside the group's operations, as in a server whose ranks
// also meet in collectives of their own, and stop after a loss. Only that one rank may be blamed.

#include <csignal>

#include "absl/strings/match.h"
#include "tests/daemon/stub.h"
#include "tests/recovery/fixture.h"
#include "tests/recovery/follower.h"

namespace expertd::test {
namespace {

/// Long enough that a busy machine makes no healthy rank late.
constexpr absl::Duration kTimeout = absl::Seconds(2);

/// Four ranks, which take no step until they are told. On two nodes, rank 0's daemon has to hear of
/// rank 3 from another.
class Bystanders : public StageTest {
 protected:
  absl::Status Begin(StageOptions options) {
    options.ranks_each = 4 / options.nodes;
    options.recovers = options.steps = false;
    EXPERTD_RETURN_IF_ERROR(StageTest::Begin(options));
    follower_.emplace(stage().cluster().node(0));
    return absl::OkStatus();
  }

  void Release(std::initializer_list<int> ranks) {
    for (const int number : ranks) rank(number)->step_limit = INT64_MAX;
  }

  /// What `why` says of the only group, as in "3; held up: 0 1".
  std::string Why() {
    const auto why = Stub(stage().cluster().node(0).socket()).Call(v1::WhyRequest());
    if (!why.ok()) return why.status().ToString();
    const auto rank_of = [](std::string* out, const v1::Culprit& one) {
      absl::StrAppend(out, one.rank());
    };
    return absl::StrCat(absl::StrJoin(why->culprits(), " ", rank_of),
                        why->bystanders().empty() ? "" : "; held up: ",
                        absl::StrJoin(why->bystanders(), " ", rank_of));
  }
  bool ComesToSay(const std::string& words) {
    return Soon([&] { return Why() == words; });
  }

  /// Empty if the groups are healthy.
  std::string Health() {
    Program health({ProgramPath("expertctl"), "--socket", stage().cluster().node(0).socket(),
                    "health", "--groups"});
    return health.Wait().ok() ? "" : health.Output();
  }

  std::optional<Follower> follower_;
};

TEST_F(Bystanders, AStoppedOrDeadWorkerIsNamedWhileNobodyWaits) {
  ASSERT_OK(Begin({.nodes = 2, .policy = EXPERTD_POLICY_FAIL}));
  rank(3).Signal(SIGSTOP);
  ASSERT_TRUE(follower_->Sees("RANK_STOPPED 3"));
  EXPECT_EQ(Why(), "3");
  EXPECT_EQ(Health(), "group \"g\": rank 3 is stopped or frozen\n");
  rank(3).Signal(SIGCONT);
  ASSERT_TRUE(follower_->Sees("RANK_CONTINUED 3"));
  EXPECT_EQ(Why() + Health(), "");
  rank(2).Signal(SIGKILL);
  ASSERT_TRUE(follower_->Sees("RANK_DIED 2"));
  EXPECT_EQ(Why(), "2");
  EXPECT_EQ(Health(), "group \"g\": rank 2 has left or died\n");
}

TEST_F(Bystanders, ARankThatAStoppedOneHoldsUpIsNeitherAtFaultNorMasked) {
  ASSERT_OK(Begin({.nodes = 2}));
  rank(3).Signal(SIGSTOP);
  ASSERT_TRUE(follower_->Sees("RANK_STOPPED 3"));
  Release({0});
  EXPECT_TRUE(ComesToSay("3; held up: 1"));
  ASSERT_OK(stage().SetTimeout(2 * kTimeout));
  ASSERT_TRUE(follower_->Sees("RANK_MASKED 3"));
  Release({1, 2});
  ASSERT_OK(stage().AwaitSteps(Bit(3)));
  EXPECT_EQ(follower_->StoryOf(3), "RANK_STOPPED 3, RANK_TIMED_OUT 3, RANK_MASKED 3");
  EXPECT_FALSE(absl::StrContains(stage().cluster().Log(), "is slow"));
  EXPECT_EQ(Failed(), 0);
}

TEST_F(Bystanders, UnderFailTheVerdictNamesTheStoppedRank) {
  ASSERT_OK(Begin({.policy = EXPERTD_POLICY_FAIL, .timeout = kTimeout}));
  rank(3).Signal(SIGSTOP);
  Release({0});
  EXPECT_TRUE(Fails(rank(0).AwaitError(), Code::kDeadlineExceeded, {"rank 3", "is stopped"}));
  EXPECT_EQ(rank(0)->blamed, 3);
}

TEST_F(Bystanders, UnderFailADeathEndsAWaitForAnotherRank) {
  ASSERT_OK(Begin({.policy = EXPERTD_POLICY_FAIL}));
  Release({0});
  rank(3).Signal(SIGKILL);
  EXPECT_TRUE(Fails(rank(0).AwaitError(), {"rank 3"}));
  EXPECT_EQ(rank(0)->blamed, 3);
}

TEST_F(Bystanders, UnderFailARankThatResetsAtOnceIsNotBlamedOnAnotherNode) {
  ASSERT_OK(Begin({.nodes = 2, .policy = EXPERTD_POLICY_FAIL}));
  rank(2)->pause_ms = 0;
  rank(2)->recovers = true;
  rank(3).Signal(SIGKILL);
  Release({0, 1, 2});
  for (const int survivor : {0, 1, 2}) {
    EXPECT_TRUE(Fails(rank(survivor).AwaitError(), {"rank 3"}));
    EXPECT_EQ(rank(survivor)->blamed, 3);
  }
}

TEST_F(Bystanders, AbsentRanksAreTimedTogether) {
  ASSERT_OK(Begin({.timeout = kTimeout}));
  Release({0});
  ASSERT_OK(stage().AwaitSteps(Bit(1) | Bit(2) | Bit(3)));
  ASSERT_TRUE(follower_->Sees("RANK_MASKED 3"));
  std::vector<int64_t> times;
  for (const v1::Event& event : follower_->Events()) {
    if (event.kind() == v1::EVENT_KIND_RANK_TIMED_OUT) times.push_back(event.time_ms());
  }
  ASSERT_EQ(times.size(), 3);
  EXPECT_LT(absl::Milliseconds(times.back() - times.front()), kTimeout);
}

TEST_F(Bystanders, SurvivorsThatHaveParkedAreSetAsideAndTheResetWaitsForThem) {
  ASSERT_OK(Begin({.nodes = 2, .regroup = absl::Milliseconds(200)}));
  rank(3).Signal(SIGKILL);
  Release({2});
  ASSERT_OK(stage().AwaitSteps(Bit(0) | Bit(1) | Bit(3)));
  EXPECT_TRUE(ComesToSay("3; held up: 0 1"));
  EXPECT_TRUE(absl::StartsWith(Health(), "group \"g\": rank 3 is masked"));

  for (const int number : {2, 0}) {
    rank(number).Tell(Order::kReset);
    ASSERT_TRUE(follower_->Sees(absl::StrCat("RANK_RESETTING ", number)));
  }
  EXPECT_EQ(Why(), "3; held up: 0 1 2");
  rank(1).Tell(Order::kReset);
  Release({0, 1});
  ASSERT_OK(stage().AwaitSteps(Bit(3)));
  ASSERT_TRUE(follower_->Sees("RANK_READMITTED 1"));
  EXPECT_EQ(follower_->StoryOf(1), "RANK_MASKED 1*, RANK_READMITTED 1");
  EXPECT_EQ(Failed(), 0);
}

TEST_F(Bystanders, OneThatNeverComesBackHoldsTheResetUpForOneTimeout) {
  ASSERT_OK(Begin({.nodes = 2, .timeout = kTimeout, .regroup = absl::Milliseconds(200)}));
  rank(3).Signal(SIGKILL);
  Release({2});
  ASSERT_OK(stage().AwaitSteps(Bit(0) | Bit(1) | Bit(3)));
  ASSERT_OK(stage().Reset(Bit(1) | Bit(3)));
  Release({0});
  ASSERT_OK(stage().AwaitSteps(Bit(1) | Bit(3)));
  // Ranks 0 and 2 run, so at any one moment `why` may also find one waiting for the other.
  EXPECT_TRUE(ComesToSay("1 3"));
  EXPECT_EQ(Failed(), 0);
}

}  // namespace
}  // namespace expertd::test
