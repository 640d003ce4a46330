#include <csignal>
#include <thread>

#include "tests/cli/scene.h"
#include "tests/support/wall_clock.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

void ExpectStatusShowsThisWorker(const Daemon& daemon) {
  const Outcome table = Expertctl("status --socket " + daemon.socket()).Wait();
  EXPECT_EQ(table.exit_code, 0) << table.err;
  EXPECT_THAT(table.out,
              AllOf(HasSubstr(R"(../模型 "a"\\\x0a\x1b[2J\u009b%s)"), Not(HasSubstr("\x1b")),
                    HasSubstr(absl::StrCat("active  ", getpid())), HasSubstr("lane 0: barrier 0")));

  const Json status = AskJson(daemon, {"status"});
  EXPECT_EQ(Number(status, "pid"), daemon.pid());
  const Json group = List(status, "groups").at(0);
  EXPECT_EQ(Text(group, "name"), kHostileName);
  const Json rank = List(group, "ranks").at(0);
  EXPECT_EQ(Number(rank, "rank"), 0);
  EXPECT_EQ(Number(rank, "worker_pid"), getpid());
}

TEST(Status, ShowsALiveGroupAndKeepsItsNameText) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  RunWorkers(2, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(*daemon, kHostileName, worker));
    ASSERT_OK(group.Barrier());
    if (worker.rank() == 0) ExpectStatusShowsThisWorker(*daemon);
    worker.Meet();
  });
}

TEST(Status, TellsAnIdleDaemonFromNone) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  const std::string command = "status --socket " + daemon->socket();
  const Outcome idle = Expertctl(command).Wait();
  EXPECT_EQ(idle.exit_code, 0);
  EXPECT_THAT(idle.out, AllOf(HasSubstr("no groups"), testing::ContainsRegex("up [0-9]+s")));

  ASSERT_OK(daemon->Stop());
  const Outcome none = Expertctl(command + " --json").Wait();
  EXPECT_EQ(none.exit_code, 3);
  EXPECT_EQ(none.out, "");
  EXPECT_THAT(none.err, HasSubstr("no daemon answers at " + daemon->socket()));
}

TEST(Socket, TheFlagOverridesTheVariable) {
  ASSERT_OK_AND_ASSIGN(const auto named, Daemon::Start());
  ASSERT_OK_AND_ASSIGN(const auto other, Daemon::Start());
  EXPECT_EQ(Number(AskJson(*other, {"status", "--socket", named->socket()}), "pid"), named->pid());
  EXPECT_EQ(Ask(*other, {"drain", "--socket", named->socket()}).exit_code, 0);
  EXPECT_TRUE(Flag(AskJson(*named, {"status"}), "draining"));
  EXPECT_FALSE(Flag(AskJson(*other, {"status"}), "draining"));

  ASSERT_OK(other->Stop());
  EXPECT_EQ(Ask(*other, {"timeout", "get", "--socket", named->socket()}).exit_code, 0);
}

TEST(Status, GivesUpOnASilentDaemonThoughTheClockIsSetBack) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  WallClock clock;
  std::vector<std::string> words = clock.Prefix();
  words.insert(words.end(),
               {ProgramPath("expertctl"), "status", "--wait", "1s", "--socket", daemon->socket()});
  kill(daemon->pid(), SIGSTOP);
  Expertctl status(Expertctl::Program{words});
  // One of the steps comes while it waits, however long it takes to start.
  std::jthread setter([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); absl::SleepFor(absl::Milliseconds(200)))
      clock.Step(-absl::Hours(1));
  });
  EXPECT_THAT(status.Wait().err, testing::HasSubstr("no daemon answers"));
  kill(daemon->pid(), SIGCONT);
}

TEST(Status, SaysWhyAReloadWasRefused) {
  const Scratch scratch;
  ASSERT_OK_AND_ASSIGN(const auto daemon,
                       Daemon::Start({"--config", scratch.Write("expertd.toml", "")}));
  scratch.Write("expertd.toml", "timeout = 5\n");
  kill(daemon->pid(), SIGUSR2);
  ASSERT_TRUE(daemon->Logs("refused to reload"));
  EXPECT_THAT(Ask(*daemon, {"status"}).out,
              testing::ContainsRegex("reload was refused: .*expertd.toml, line 1"));
  EXPECT_EQ(Ask(*daemon, {"health"}).exit_code, 0);
}

}  // namespace
}  // namespace expertd::test
