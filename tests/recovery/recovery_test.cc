// Workers that die, hang or are late, and engines that crash. Unless a test sets a timeout, none
// can pass for the prompt reaction that is wanted.

#include <csignal>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "tests/daemon/stub.h"
#include "tests/recovery/fixture.h"

namespace expertd::test {
namespace {

/// Long enough that a busy machine makes no healthy rank late.
constexpr absl::Duration kTimeout = absl::Seconds(2);

/// Every shape has four ranks.
class Recovery : public ShapedTest {
 protected:
  /// Makes an operator's call on the first node.
  template <class Request>
  auto Operate(Request request) {
    request.set_group("g");
    return Stub(stage().cluster().node(0).socket()).Call(request);
  }
};

INSTANTIATE_TEST_SUITE_P(, Recovery,
                         testing::Values(StageShape{"one_node", 1, 4, EXPERTD_PLACEMENT_DAEMON},
                                         StageShape{"two_nodes", 2, 2, EXPERTD_PLACEMENT_INLINE}),
                         [](const auto& test) { return test.param.name; });

TEST_P(Recovery, ADeadWorkerIsMaskedAndThenReplaced) {
  ASSERT_OK(Begin({.recovers = false}));
  rank(2).Signal(SIGKILL);
  ASSERT_OK(stage().AwaitSteps(Bit(2)));
  EXPECT_NE(stage().Group(0).ranks(2).masked(), "");

  stage().Cast(2);
  ASSERT_TRUE(Soon([&] { return stage().Group(0).ranks(2).state() == v1::RANK_STATE_JOINING; }));
  ASSERT_OK(stage().AwaitSteps(Bit(2)));
  EXPECT_EQ(rank(2)->joined_ns, 0);
  for (const int survivor : {0, 1, 3}) rank(survivor)->recovers = true;
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), 0);
  const v1::GroupEvents events = stage().Group(stage().node_of(2)).events();
  EXPECT_EQ(events.masks(), 1);
  EXPECT_EQ(events.resets(), 1);
  EXPECT_EQ(events.replacements(), 1);
}

TEST_P(Recovery, AWorkerThatLeavesIsMissedButIsNoFault) {
  ASSERT_OK(Begin({.recovers = false}));
  rank(2).Tell(Order::kLeave);
  ASSERT_OK(stage().AwaitSteps(Bit(2)));
  for (int node = 0; node < GetParam().nodes; ++node) {
    EXPECT_EQ(stage().Group(node).ranks(2).masked(), "its worker left");
    EXPECT_EQ(stage().Group(node).events().masks(), 0);
  }
  EXPECT_FALSE(absl::StrContains(stage().cluster().Log(), " warning "));
}

TEST_P(Recovery, AStoppedRankIsMaskedGetsAnErrorAndIsReadmitted) {
  ASSERT_OK(Begin({.timeout = kTimeout, .recovers = false}));
  rank(1).Signal(SIGSTOP);
  ASSERT_OK(stage().AwaitSteps(Bit(1)));
  rank(1).Signal(SIGCONT);
  EXPECT_TRUE(Fails(rank(1).AwaitError(), Code::kAborted, {"rank 1", "masked", "has waited 2s"}));
  ASSERT_OK(stage().AwaitSteps(Bit(1)));

  // The others wait for it, although it calls after all of them.
  for (const int other : {0, 2, 3}) rank(other).Tell(Order::kReset, 60'000);
  absl::SleepFor(absl::Milliseconds(200));
  rank(1).Tell(Order::kReset);
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), Bit(1));
}

TEST_P(Recovery, ARankThatIsOftenLateIsNamedAndNotBlamed) {
  ASSERT_OK(Begin({.timeout = 2 * kTimeout}));
  const int64_t steps = rank(0)->steps;
  rank(3)->pause_ms = absl::ToInt64Milliseconds(0.9 * 2 * kTimeout);
  ASSERT_TRUE(
      Soon([&] { return stage().Group(0).ranks(3).slow() && rank(0)->steps >= steps + 1; }));
  const int64_t late_steps = rank(3)->steps;
  ASSERT_TRUE(Soon([&] { return rank(3)->steps >= late_steps + 2; }));
  const v1::GroupStatus group = stage().Group(0);
  for (const v1::RankStatus& status : group.ranks()) EXPECT_EQ(status.slow(), status.rank() == 3);
  EXPECT_EQ(group.events().masks(), 0);
  EXPECT_EQ(Failed(), 0);
}

TEST_P(Recovery, OnlyTheHeadOfAChainIsBlamedOnceTheTimeoutIsLowered) {
  ASSERT_OK(Begin({.policy = EXPERTD_POLICY_FAIL, .recovers = false, .steps = false}));
  // The rank at the tail waits longest, so its own deadline would come first.
  rank(0).Tell(Order::kReceive, 2);
  ASSERT_TRUE(Soon([&] { return stage().Group(0).ranks(0).lanes(0).waited_ms() > 500; }));
  rank(3).Signal(SIGSTOP);
  rank(2).Tell(Order::kReceive, 3);
  v1::WhyResponse why;
  ASSERT_TRUE(
      Soon([&] { return (why = Operate(v1::WhyRequest()).value_or(why)).waits_size() == 2; }));
  ASSERT_EQ(why.culprits_size(), 1);
  EXPECT_EQ(why.culprits(0).rank(), 3);

  v1::SetTimeoutRequest lower;
  lower.set_timeout_ms(absl::ToInt64Milliseconds(kTimeout));
  ASSERT_OK(Operate(lower));
  for (const int waiter : {0, 2}) {
    EXPECT_TRUE(Fails(rank(waiter).AwaitError(), Code::kDeadlineExceeded,
                      {absl::StrCat("pid ", rank(3).pid())}));
    EXPECT_EQ(rank(waiter)->blamed, 3);
  }
  EXPECT_NE(stage().Group(0).broken(), "");

  rank(3).Signal(SIGCONT);
  ASSERT_OK(stage().Reset());
  for (int number = 0; number < stage().ranks(); ++number) rank(number)->step_limit = INT64_MAX;
  EXPECT_OK(stage().AwaitSteps());
  EXPECT_EQ(stage().Group(0).broken(), "");
}

TEST_P(Recovery, UnderFailAllNameTheDeadRankAndAReplacementRevivesTheGroup) {
  ASSERT_OK(Begin({.policy = EXPERTD_POLICY_FAIL}));
  const std::string pid = absl::StrCat("pid ", rank(3).pid());
  rank(3).Signal(SIGKILL);
  for (const int other : {0, 1, 2}) {
    EXPECT_TRUE(Fails(rank(other).AwaitError(),
                      {"rank 3", GetParam().nodes > 1 ? "node node1, " + pid : pid}));
    EXPECT_EQ(rank(other)->blamed, 3);
  }
  stage().Cast(3);
  EXPECT_OK(stage().AwaitSteps());
}

TEST_P(Recovery, ACrashedEngineIsRestarted) {
  ASSERT_OK(Begin({}));
  const pid_t engine = stage().EnginePid(2);
  ASSERT_GT(engine, 0);
  kill(engine, SIGKILL);
  ASSERT_TRUE(Soon([&] { return rank(2)->resets == 1; }));
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), Bit(2));
  EXPECT_NE(stage().EnginePid(2), engine);
  EXPECT_EQ(stage().Group(stage().node_of(2)).events().engine_restarts(), 1);
}

TEST_P(Recovery, AWorkersMaskLastsUntilAResetAndAnOperatorsUntilUnmask) {
  ASSERT_OK(Begin({.recovers = false}));
  rank(0).Tell(Order::kMask, 3);
  EXPECT_TRUE(Fails(rank(3).AwaitError(), Code::kAborted, {"rank 0 has masked it"}));
  ASSERT_OK(stage().AwaitSteps(Bit(3)));
  ASSERT_OK(stage().Reset(0, 60'000));
  ASSERT_OK(stage().AwaitSteps());

  v1::MaskRequest mask;
  mask.set_rank(2);
  ASSERT_OK(Operate(mask));
  rank(2).Tell(Order::kReset);
  ASSERT_OK(stage().Reset(Bit(2), 60'000));
  ASSERT_OK(stage().AwaitSteps(Bit(2)));
  v1::UnmaskRequest unmask;
  unmask.set_rank(2);
  ASSERT_OK(Operate(unmask));
  ASSERT_OK(stage().Reset(Bit(2), 60'000));
  EXPECT_OK(stage().AwaitSteps());
}

TEST_P(Recovery, AResetGoesOnWithoutARankThatNeverCallsIt) {
  ASSERT_OK(Begin({.timeout = kTimeout, .recovers = false, .steps = false}));
  rank(1).Signal(SIGSTOP);
  ASSERT_OK(stage().Reset(Bit(1)));
  for (const int other : {0, 2, 3}) rank(other)->step_limit = INT64_MAX;
  ASSERT_OK(stage().AwaitSteps(Bit(1)));
  // One caller does not mask the others.
  EXPECT_TRUE(Fails(stage().Reset(~Bit(0)), Code::kDeadlineExceeded,
                    {"rank 2", "rank 3", "have not called reset"}));
  EXPECT_OK(stage().AwaitSteps(Bit(0) | Bit(1)));
}

}  // namespace
}  // namespace expertd::test
