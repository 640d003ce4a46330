// Supervisors and whole nodes that end or are cut off, and workers in namespaces of their own.

#include <csignal>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "tests/recovery/fixture.h"
#include "tests/recovery/wires.h"

namespace expertd::test {
namespace {

using Daemons = StageTest;

constexpr absl::Duration kTimeout = absl::Seconds(2);
constexpr uint64_t kThirdNode = Bit(4) | Bit(5);

TEST_F(Daemons, ANewSupervisorTakesOverUnderLoad) {
  ASSERT_OK(Begin({.nodes = 2,
                   .ranks_each = 2,
                   .placement = EXPERTD_PLACEMENT_DAEMON,
                   .cluster = {.flags = {"--adopt-within", "1m"}}}));
  const v1::RankStatus before = stage().Group(0).ranks(1);
  stage().cluster().node(0).Kill();
  ASSERT_TRUE(Soon([&] { return !stage().Group(1).nodes(0).unreachable().empty(); }));
  ASSERT_OK(stage().AwaitSteps());

  ASSERT_OK(stage().cluster().Restart(0));
  const v1::RankStatus after = stage().Group(0).ranks(1);
  EXPECT_EQ(after.state(), v1::RANK_STATE_ACTIVE);
  EXPECT_EQ(after.engine_pid(), before.engine_pid());
  EXPECT_EQ(after.heap_used_bytes(), before.heap_used_bytes());
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_EQ(stage().Group(1).events().masks(), 0);

  // It sees an adopted worker die, has its window for a replacement, and serves the other's
  // session.
  rank(1).Signal(SIGKILL);
  ASSERT_OK(stage().AwaitSteps(Bit(1)));
  stage().Cast(1);
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), 0);
  rank(0).Tell(Order::kLeave);
  EXPECT_OK(rank(0).program().Wait());
}

TEST_F(Daemons, AnIdleWorkersFirstCallReachesTheNewSupervisor) {
  ASSERT_OK(Begin({.recovers = false, .cluster = {.flags = {"--adopt-within", "1m"}}}));
  stage().cluster().node(0).Kill();
  // One call comes before the new supervisor, and one after it.
  rank(0).Tell(Order::kMask, 2);
  ASSERT_OK(stage().cluster().Restart(0));
  ASSERT_TRUE(Soon([&] { return rank(0)->order == Order::kNone; }));
  EXPECT_EQ(rank(0)->errors, 0);
  rank(1).Tell(Order::kLeave);
  EXPECT_OK(rank(1).program().Wait());
}

TEST_F(Daemons, AnInitReplacesASupervisorThatDiesOrHandsOver) {
  ASSERT_OK(Begin({.cluster = {.flags = {"--init", "--adopt-within", "1m"}}}));
  for (const int signal : {SIGKILL, SIGUSR2}) {
    const pid_t old = stage().Status(0).pid();
    ASSERT_GT(old, 0);
    kill(signal == SIGKILL ? old : stage().cluster().node(0).pid(), signal);
    ASSERT_TRUE(Soon([&] {
      const pid_t pid = stage().Status(0).pid();
      return pid != 0 && pid != old;
    }));
    ASSERT_OK(stage().Reset());
    ASSERT_OK(stage().AwaitSteps());
  }
  EXPECT_EQ(Failed(), 0);
  const pid_t engine = stage().EnginePid(0);
  EXPECT_OK(stage().cluster().Stop());
  EXPECT_FALSE(IsRunning(engine));
}

TEST_F(Daemons, ALostNodeIsMaskedItsWorkersAreToldAndItComesBack) {
  ASSERT_OK(Begin({.nodes = 3, .ranks_each = 2, .timeout = kTimeout, .recovers = false}));
  stage().KillDaemon(2);
  ASSERT_OK(stage().AwaitSteps(kThirdNode));
  EXPECT_TRUE(Fails(rank(4).AwaitError(), Code::kUnavailable, {"engine", "has ended"}));
  EXPECT_TRUE(Fails(stage().Reset(~Bit(4)), Code::kUnavailable, {"the daemon at"}));

  ASSERT_OK(stage().cluster().Restart(2));
  for (const int lost : {4, 5}) stage().Cast(lost);
  for (int number = 0; number < stage().ranks(); ++number) rank(number)->recovers = true;
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), 0);
}

TEST_F(Daemons, SigtermGivesGroupsThatRunAGracePeriod) {
  ASSERT_OK(Begin({.ranks_each = 2, .cluster = {.flags = {"--drain-grace", "1h"}}}));
  const pid_t daemon = stage().cluster().node(0).pid();
  kill(daemon, SIGTERM);
  ASSERT_TRUE(Soon([&] { return absl::StrContains(stage().cluster().Log(), "got SIGTERM"); }));
  stage().Cast(1);
  EXPECT_TRUE(Fails(rank(1).AwaitError(), Code::kUnavailable, {"stopping"}));
  ASSERT_OK(stage().AwaitSteps(Bit(1)));
  rank(0).Tell(Order::kLeave);
  EXPECT_OK(rank(0).program().Wait());
  EXPECT_TRUE(Soon([&] { return !IsRunning(daemon); }));
  EXPECT_OK(stage().cluster().Stop());
}

TEST_F(Daemons, WorkersMayLiveInOtherNamespaces) {
  std::vector<std::string> prefix = {
      "env",   "CUDA_VISIBLE_DEVICES=", "unshare",     "--map-root-user", "--ipc",
      "--pid", "--mount-proc",          "--kill-child"};
  std::vector<std::string> trial = prefix;
  trial.emplace_back("true");
  if (const absl::Status status = Program(trial).Wait(); !status.ok()) {
    GTEST_SKIP() << "skipped: no namespaces: " << status.message();
  }
  ASSERT_OK(Begin({.cluster = {.flags = {"--init"}, .prefix = [&](int) { return prefix; }}}));
  EXPECT_EQ(stage().Group(0).ranks(0).worker_pid(), 0);
  rank(1).Signal(SIGSTOP);
  EXPECT_TRUE(Soon([&] { return stage().Group(0).ranks(1).has_stopped_ms(); }));
  rank(1).Signal(SIGCONT);
  EXPECT_TRUE(Soon([&] { return !stage().Group(0).ranks(1).has_stopped_ms(); }));
  rank(2).Signal(SIGKILL);
  ASSERT_OK(stage().AwaitSteps(Bit(2)));
  stage().Cast(2);
  EXPECT_OK(stage().AwaitSteps());
  // unshare passes no signal on, and takes the namespace with it.
  stage().cluster().node(0).Kill();
}

class Cuts : public StageTest {
 protected:
  void SetUp() override {
    auto wires = Wires::Create(3);
    if (!wires.ok()) GTEST_SKIP() << "skipped: no namespaces: " << wires.status().message();
    wires_ = *std::move(wires);
  }

  absl::Status Begin(expertd_policy policy) {
    return StageTest::Begin({.nodes = 3,
                             .ranks_each = 2,
                             .policy = policy,
                             .timeout = kTimeout,
                             .recovers = false,
                             .cluster = wires_->Options()});
  }

  std::unique_ptr<Wires> wires_;
};

using Hosts = Cuts;

TEST_F(Hosts, MayKnowTheirOwnNamesByALoopbackAddressAsDebiansDo) {
  const std::string script = R"sh(
    hostname gpu-$0
    file=$(mktemp)
    for n in 1 2 3; do
      if [ $n = $0 ]; then echo 127.0.1.1 gpu-$n; else echo 192.168.0.$n gpu-$n; fi
    done >$file
    mount --bind $file /etc/hosts
    rm $file
    exec "$@")sh";
  const auto prefix = [script, within = wires_->Options().prefix](int node) {
    std::vector<std::string> words = within(node);
    words.insert(words.end(),
                 {"unshare", "--uts", "--mount", "sh", "-ec", script, std::to_string(node + 1)});
    return words;
  };
  ASSERT_OK(StageTest::Begin({.nodes = 3,
                              .ranks_each = 1,
                              .cluster = {.flags = {"--transport", "fabric"},
                                          .prefix = prefix,
                                          .host = [](int) { return "0.0.0.0"; }}}));
  EXPECT_TRUE(absl::StartsWith(stage().cluster().address(0), "gpu-1:"));
  EXPECT_EQ(Failed(), 0);
}

TEST_F(Cuts, UnderFailTheLinkIsBlamed) {
  ASSERT_OK(Begin(EXPERTD_POLICY_FAIL));
  ASSERT_OK(wires_->Set(2, Wires::Link::kData, false));
  for (int number = 0; number < stage().ranks(); ++number) {
    EXPECT_TRUE(
        Fails(rank(number).AwaitError(), Code::kUnavailable, {"network", "node2", "fabric"}));
  }
  ASSERT_OK(wires_->Set(2, Wires::Link::kData, true));
  ASSERT_OK(stage().Reset());
  EXPECT_OK(stage().AwaitSteps());
}

TEST_F(Cuts, UnderMaskOnlyTheNodeThatIsCutOffIsLost) {
  ASSERT_OK(Begin(EXPERTD_POLICY_MASK));
  ASSERT_OK(wires_->Set(0, Wires::Link::kData, false));
  ASSERT_OK(stage().AwaitSteps(Bit(0) | Bit(1)));
  ASSERT_OK(wires_->Set(0, Wires::Link::kData, true));
  ASSERT_OK(stage().Reset(0, 60'000));
  EXPECT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), Bit(0) | Bit(1));
}

TEST_F(Cuts, TheSmallerSideOfAPartitionGivesWayWhenItHeals) {
  ASSERT_OK(Begin(EXPERTD_POLICY_MASK));
  for (const auto link : {Wires::Link::kControl, Wires::Link::kData})
    ASSERT_OK(wires_->Set(2, link, false));
  ASSERT_OK(stage().AwaitSteps(kThirdNode));
  ASSERT_OK(stage().AwaitSteps(Bit(4) - 1));
  // Its later epoch does not make it the one to follow.
  ASSERT_OK(stage().Reset(Bit(4) - 1));
  for (int number = 0; number < stage().ranks(); ++number) rank(number)->recovers = true;
  for (const auto link : {Wires::Link::kData, Wires::Link::kControl})
    ASSERT_OK(wires_->Set(2, link, true));
  EXPECT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), kThirdNode);
}

}  // namespace
}  // namespace expertd::test
