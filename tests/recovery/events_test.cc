// The stream of events, as `expertctl events` prints it.

#include <csignal>

#include "daemon/admin/event_log.h"
#include "tests/recovery/fixture.h"
#include "tests/recovery/follower.h"

namespace expertd::test {
namespace {

constexpr int kNoRank = -1;

using Events = StageTest;

TEST_F(Events, EveryDaemonTellsAGroupsWholeLife) {
  ASSERT_OK(Begin({.nodes = 2, .ranks_each = 2, .recovers = false}));
  const Follower near(stage().cluster().node(1), {"--after", "0"});
  const Follower far(stage().cluster().node(0), {"--after", "0", "g"});
  const Follower other(stage().cluster().node(0), {"--after", "0", "another group"});
  const pid_t victim = rank(2).pid();
  rank(2).Signal(SIGKILL);
  ASSERT_TRUE(far.Sees("RANK_MASKED 2"));
  stage().Cast(2);
  for (const int survivor : {0, 1, 3}) rank(survivor)->recovers = true;
  ASSERT_OK(stage().AwaitSteps());
  ASSERT_TRUE(far.Sees("RANK_READMITTED 2"));
  for (int number = 0; number < 4; ++number) rank(number).Tell(Order::kLeave);

  for (const Follower* follower : {&near, &far}) {
    ASSERT_TRUE(follower->Sees("GROUP_ENDED"));
    EXPECT_EQ(follower->StoryOf(kNoRank), "FOLLOWING, GROUP_FORMED, GROUP_RESET, GROUP_ENDED");
    EXPECT_EQ(follower->StoryOf(0), "RANK_JOINED 0, RANK_LEFT 0");
    EXPECT_EQ(follower->StoryOf(2),
              "RANK_JOINED 2, RANK_DIED 2, RANK_MASKED 2, RANK_JOINED 2, RANK_READMITTED 2, "
              "RANK_LEFT 2");
    const std::vector<v1::Event> events = follower->Events();
    for (size_t i = 2; i < events.size(); ++i)
      EXPECT_EQ(events[i].sequence(), events[i - 1].sequence() + 1);
    const v1::Event& death = *std::ranges::find(events, v1::EVENT_KIND_RANK_DIED, &v1::Event::kind);
    EXPECT_EQ(std::tuple(death.group(), death.ranks(), death.pid(), death.node(), death.local()),
              std::tuple("g", 4, victim, "node1", follower == &near));
  }
  EXPECT_EQ(other.Words(), std::vector<std::string>{"FOLLOWING"});
}

TEST_F(Events, ATimeoutNamesTheRankThatHasBrokenTheGroup) {
  ASSERT_OK(Begin({.policy = EXPERTD_POLICY_FAIL, .recovers = false}));
  const Follower follower(stage().cluster().node(0));
  rank(1)->step_limit = 0;
  ASSERT_OK(stage().SetTimeout(absl::Seconds(2)));
  ASSERT_TRUE(follower.Sees("GROUP_BROKEN 1"));
  EXPECT_EQ(follower.StoryOf(1), "RANK_TIMED_OUT 1, GROUP_BROKEN 1");
  EXPECT_EQ(follower.StoryOf(0) + follower.StoryOf(2), "");

  // A reader resumes behind any event.
  const std::vector<v1::Event> events = follower.Events();
  Follower late(stage().cluster().node(0),
                {"--no-follow", "--after", absl::StrCat(events.back().sequence() - 1)});
  EXPECT_OK(late.program().Wait());
  EXPECT_EQ(late.Words(), std::vector<std::string>{"GROUP_BROKEN 1"});
}

TEST_F(Events, AFollowerOutlastsASupervisorAndHearsWhatItHasMissed) {
  ASSERT_OK(Begin({.recovers = false}));
  Follower follower(stage().cluster().node(0), {"--wait", "1m"});
  rank(2).Signal(SIGKILL);
  ASSERT_TRUE(follower.Sees("RANK_MASKED 2"));
  stage().cluster().node(0).Kill();
  ASSERT_OK(stage().cluster().Restart(0));
  ASSERT_TRUE(Soon([&] { return std::ranges::count(follower.Words(), "RANK_MASKED 2") == 2; }));
  EXPECT_EQ(follower.StoryOf(kNoRank), "FOLLOWING, FOLLOWING, MISSED, GROUP_ADOPTED");
  EXPECT_EQ(follower.StoryOf(2), "RANK_DIED 2, RANK_MASKED 2, RANK_DIED 2, RANK_MASKED 2");
}

TEST_F(Events, AReaderThatStandsStillHoldsUpNeitherTheGroupNorTheDaemonsEnd) {
  ASSERT_OK(Begin({.ranks_each = 1, .recovers = false}));
  Follower follower(stage().cluster().node(0), {"--wait", "100ms"});
  kill(follower.program().pid(), SIGSTOP);
  // Their events fill the socket.
  constexpr int kResets = 400;
  rank(0)->pause_ms = 0;
  for (int count = 0; count < kResets; ++count) ASSERT_OK(stage().Reset());
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_OK(stage().cluster().Stop());
  kill(follower.program().pid(), SIGCONT);
  EXPECT_TRUE(Fails(follower.program().Wait(), {"GROUP_RESET", "no daemon answers"}));
}

TEST(EventLog, TellsAReaderThatFallsBehindOfTheGap) {
  EventLog log;
  const uint64_t start = log.last();
  EXPECT_TRUE(log.Read(0, absl::ZeroDuration()).empty());
  for (size_t i = 0; i < EventLog::kKept; ++i) log.Add({});
  EXPECT_EQ(log.Read(start, absl::ZeroDuration()).at(0).sequence(), start + 1);
  log.Add({});
  for (const uint64_t after : {uint64_t{0}, start, start - 1, log.last() + 1}) {
    const std::vector<v1::Event> batch = log.Read(after, absl::ZeroDuration());
    EXPECT_EQ(batch.at(0).kind(), v1::EVENT_KIND_MISSED);
    EXPECT_EQ(batch.at(0).sequence(), start + 1);
    EXPECT_EQ(batch.at(1).sequence(), start + 2);
  }
}

}  // namespace
}  // namespace expertd::test
