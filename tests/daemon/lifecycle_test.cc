#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/fd_socket.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"

namespace expertd::test {
namespace {

namespace fs = std::filesystem;

/// For daemons that a test starts by itself, at `path()`.
class LifecycleTest : public DaemonTest {
 protected:
  std::string path() const { return fs::path(socket()).parent_path() / "new" / "50% ?#" / "s"; }
  std::vector<std::string> Command() const { return {ProgramPath("expertd"), "--socket", path()}; }

  static bool Listens(const Program& daemon) {
    return Eventually([&] { return absl::StrContains(daemon.Output(), "is listening"); });
  }
  absl::StatusOr<v1::StatusResponse> Ask() const { return Stub(path()).Call(v1::StatusRequest()); }
};

TEST_F(LifecycleTest, StartsWithNoArgumentsAndRemovesItsSockets) {
  for (const int signal : {SIGTERM, SIGINT}) {
    Program daemon({"env", "EXPERTD_SOCKET=" + path(), ProgramPath("expertd")});
    ASSERT_TRUE(Listens(daemon)) << daemon.Output();
    ASSERT_OK_AND_ASSIGN(const auto status, Ask());
    EXPECT_EQ(status.pid(), daemon.pid());
    EXPECT_EQ(status.version(), EXPERTD_VERSION);
    kill(daemon.pid(), signal);
    EXPECT_OK(daemon.Wait());
    EXPECT_TRUE(fs::is_empty(fs::path(path()).parent_path()));
  }
}

TEST_F(LifecycleTest, RefusesToStartOverALiveDaemon) {
  EXPECT_TRUE(Fails(Program({ProgramPath("expertd"), "--socket", socket()}).Wait(),
                    {"already running", socket()}));
  EXPECT_EQ(Status().pid(), daemon_->pid());
  EXPECT_TRUE(Fails(FetchGroupFds(socket(), "none"), Code::kUnauthenticated));
}

TEST_F(LifecycleTest, ReplacesStaleSockets) {
  ASSERT_TRUE(Listens(Program(Command())));
  ASSERT_TRUE(fs::is_socket(path()));
  const Program second(Command());
  ASSERT_TRUE(Listens(second)) << second.Output();
  EXPECT_OK(Ask());
}

TEST_F(LifecycleTest, LeavesAFileThatIsNoSocket) {
  fs::create_directories(fs::path(path()).parent_path());
  std::ofstream(path()) << "data";
  EXPECT_TRUE(Fails(Program(Command()).Wait(), {"is not a socket"}));
  EXPECT_EQ(fs::file_size(path()), 4);
}

TEST_F(LifecycleTest, ExplainsBadFlags) {
  const auto run = [&](const std::string& flag, const std::string& value) {
    return Program({"env", "EXPERTD_SOCKET=" + path(), ProgramPath("expertd"), flag, value}).Wait();
  };
  EXPECT_TRUE(Fails(run("--socket", path() + std::string(100, 'x')), {"too long", "104"}));
  EXPECT_TRUE(Fails(run("--timeout", "soon"), {"--timeout", "soon"}));
  EXPECT_TRUE(Fails(run("--timeout", "0"), {"--timeout", "1ms"}));
  EXPECT_TRUE(Fails(run("--log-level", "loud"), {"--log-level", "loud"}));
  EXPECT_TRUE(Fails(run("--allow-uid", "-1"), {"--allow-uid"}));

  Program version({ProgramPath("expertd"), "--version"});
  EXPECT_OK(version.Wait());
  EXPECT_EQ(version.Output(), "expertd " EXPERTD_VERSION "\n");
}

TEST_F(LifecycleTest, EndsWithItsParentIfAsked) {
  pid_t pid = 0;
  {
    const Program shell({"sh", "-c", R"("$0" --exit-with-parent --socket "$1" & wait)",
                         ProgramPath("expertd"), path()});
    ASSERT_TRUE(Listens(shell)) << shell.Output();
    ASSERT_OK_AND_ASSIGN(const auto status, Ask());
    pid = status.pid();
  }
  EXPECT_TRUE(Eventually([&] { return !IsRunning(pid); }));
  EXPECT_FALSE(fs::exists(path()));
}

TEST_F(LifecycleTest, EnginesEndInOrderWhenTheProcessGroupIsSignalled) {
  std::vector<std::string> command = Command();
  command.insert(command.end(), {"--log-level", "debug", "--drain-grace", "100ms"});
  Program daemon(command);
  ASSERT_TRUE(Listens(daemon));
  Stub stub(path());
  ASSERT_OK(stub.Call(JoinOf("g", 0, 1, "placement: PLACEMENT_DAEMON")));
  kill(-daemon.pid(), SIGTERM);
  EXPECT_OK(daemon.Wait());
  EXPECT_TRUE(absl::StrContains(daemon.Output(), "exited with status 0")) << daemon.Output();
}

TEST_F(LifecycleTest, StoppingEndsJoinsAndOperationsThatWait) {
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("running", 2, "timeout_ms: 600000"));
  const pid_t engine = StatusOfRank("running", 0).engine_pid();
  auto barrier =
      std::async(std::launch::async, [&] { return ranks[0].Call<v1::BarrierRequest>(); });
  auto join = StartJoin(JoinOf("forming", 0, 2, "timeout_ms: 600000"));
  ASSERT_TRUE(Reaches("forming", 0, v1::RANK_STATE_JOINING));
  ASSERT_TRUE(Eventually([&] { return StatusOfRank("running", 0).lanes(0).has_waiting_for(); }));

  EXPECT_OK(daemon_->Stop());
  EXPECT_FALSE(IsRunning(engine));
  EXPECT_TRUE(Fails(join.get(), Code::kUnavailable));
  ASSERT_OK_AND_ASSIGN(const auto ended, barrier.get());
  EXPECT_EQ(static_cast<Code>(ended.failure().code()), Code::kCancelled) << ended.DebugString();
}

TEST_F(LifecycleTest, AdmitsOnlyPermittedUsers) {
  const std::string other = absl::StrCat(geteuid() + 1);
  const std::string denial = absl::StrCat("uid ", geteuid(), " ");
  Restart({"--allow-uid", other});
  EXPECT_TRUE(Fails(Join(JoinOf("g", 0, 1)), Code::kPermissionDenied, {denial}));
  EXPECT_TRUE(Fails(Stub(socket()).Call(v1::StatusRequest()), Code::kPermissionDenied, {denial}));
  EXPECT_TRUE(Fails(FetchGroupFds(socket(), "token"), Code::kPermissionDenied, {denial}));
  EXPECT_TRUE(
      Fails(DepositFds(socket(), "token", std::array{STDERR_FILENO}), Code::kPermissionDenied));
  EXPECT_OK(daemon_->Stop());

  Restart({"--allow-uid", other, "--allow-uid", absl::StrCat(geteuid())});
  EXPECT_OK(Join(JoinOf("g", 0, 1)));
}

TEST_F(LifecycleTest, NamesCannotForgeLogLines) {
  ASSERT_OK(Join(JoinOf("a\nerror \x1b{}\"", 0, 1)));
  EXPECT_TRUE(daemon_->Logs(R"(group "a\nerror \x1b{}\"" joined)"));
}

}  // namespace
}  // namespace expertd::test
