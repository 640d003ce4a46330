// A supervisor hands over only to one that will work, and leaves it all that has been set.

#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/abi/limits.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"
#include "tests/daemon/tcp.h"

namespace expertd::test {
namespace {

namespace fs = std::filesystem;

/// Runs a copy of the program, with a group. The parameter is whether it has --init. Without that,
/// the test starts each successor. The fixture's own daemon lends its folder and a port that is
/// taken.
class ReloadTest : public DaemonTest, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    Restart({"--metrics", "127.0.0.1:0"});
    Install();
    Configure();
    Write("secret", "correct horse battery");
    Launch();
    ASSERT_TRUE(Eventually([&] { return Ask().pid() != 0; })) << program_->Output();
    for (const int rank : {0, 1}) ranks_[rank].stub = std::make_unique<Stub>(PathOf("s"));
    const auto join = [&](int rank) {
      return ranks_[rank].stub->Call(JoinOf("g", rank, 2, "policy: POLICY_MASK"));
    };
    auto other = std::async(std::launch::async, join, 1);
    ASSERT_OK_AND_ASSIGN(ranks_[0].joined, join(0));
    ASSERT_OK_AND_ASSIGN(ranks_[1].joined, other.get());
    first_ = Ask();
  }

  void TearDown() override {
    if (program_ != nullptr && program_->pid() > 0) {
      kill(program_->pid(), SIGINT);
      EXPECT_OK(program_->Wait());
      if (HasFailure()) ADD_FAILURE() << program_->Output();
    }
    DaemonTest::TearDown();
  }

  std::string PathOf(const std::string& name) const {
    return fs::path(socket()).replace_filename(name);
  }
  void Write(const std::string& name, const std::string& text) const {
    fs::remove(PathOf(name));
    std::ofstream(PathOf(name)) << text;
  }

  /// Writes the settings file, with `changes` in place of the usual keys or beside them.
  void Configure(std::map<std::string, std::string> changes = {}) const {
    changes.insert({{"socket", PathOf("s")},
                    {"adopt-within", "1m"},
                    {"metrics", "127.0.0.1:0"},
                    {"peer-listen", "127.0.0.1:0"},
                    {"peer-secret-file", PathOf("secret")},
                    {"node-name", "before"}});
    std::string text;
    for (const auto& [key, value] : changes) absl::StrAppend(&text, key, " = '", value, "'\n");
    Write("settings", text);
  }

  void Install() const {
    fs::remove(PathOf("expertd"));
    fs::copy_file(ProgramPath("expertd"), PathOf("expertd"));
  }
  void InstallScript(const std::string& script) const {
    Write("expertd", "#!/bin/sh\n" + script + "\n");
    fs::permissions(PathOf("expertd"), fs::perms::owner_all);
  }

  void Launch() {
    std::vector<std::string> words = {PathOf("expertd"), "--config", PathOf("settings")};
    if (GetParam()) words.emplace_back("--init");
    program_ = std::make_unique<Program>(words);
  }

  v1::StatusResponse Ask() const {
    return Stub(PathOf("s")).Call(v1::StatusRequest()).value_or(v1::StatusResponse());
  }

  bool Runs() const {
    const v1::StatusResponse status = Ask();
    return status.groups_size() == 1 &&
           status.groups(0).ranks(0).engine_pid() == first_.groups(0).ranks(0).engine_pid();
  }

  testing::AssertionResult Refuses(const std::string& reason) const {
    kill(program_->pid(), SIGUSR2);
    if (!Eventually([&] {
          return absl::StrContains(Ask().reload_error(), reason) &&
                 absl::StrContains(program_->Output(), reason);
        })) {
      return testing::AssertionFailure() << reason << " is not in: " << Ask().reload_error();
    }
    if (Ask().pid() != first_.pid()) return testing::AssertionFailure() << "it has handed over";
    return Meet(ranks_);
  }

  /// Sends the supervisor `signal`, and waits for its successor.
  bool Replace(int signal) {
    const pid_t old = Ask().pid();
    if (old == 0) return false;
    kill(old, signal);
    if (!GetParam()) {
      EXPECT_TRUE(Fails(program_->Wait(), {signal == SIGKILL ? "SIGKILL" : "status 75"}));
      Launch();
    }
    return Eventually([&] {
      const pid_t pid = Ask().pid();
      return pid != 0 && pid != old;
    });
  }

  std::unique_ptr<Program> program_;
  std::vector<Rank> ranks_{2};
  v1::StatusResponse first_;
};

using InitTest = ReloadTest;

std::string NameOf(const testing::TestParamInfo<bool>& test) {
  return test.param ? "init" : "alone";
}
INSTANTIATE_TEST_SUITE_P(, ReloadTest, testing::Bool(), NameOf);
INSTANTIATE_TEST_SUITE_P(, InitTest, testing::Values(true), NameOf);

TEST_P(ReloadTest, IsRefusedForSettingsThatWouldNotWork) {
  const std::string taken = Status().metrics_address();
  Write("torn", "-----BEGIN CERTIFICATE-----\nMIIB");
  const std::string torn = PathOf("torn");
  for (const auto& [changes, reason] :
       std::vector<std::pair<std::map<std::string, std::string>, std::string>>{
           {{{"timeout", "soon"}}, "soon is not a duration"},
           {{{"fabric-threads", "3"}}, "--fabric-threads takes"},
           {{{"colour", "red"}}, "unknown key"},
           {{{"peer-secret-file", PathOf("none")}}, "cannot read --peer-secret-file"},
           {{{"peer-cert", torn}, {"peer-key", torn}, {"peer-ca", torn}}, "holds no certificate"},
           {{{"peer-listen", taken}}, "--peer-listen " + taken + ": the port is taken"},
           {{{"metrics", taken}}, "--metrics at " + taken + ": the port is taken"},
           {{{"metrics", first_.peer_address()}, {"peer-listen", first_.peer_address()}},
            "--metrics at " + first_.peer_address()},
           {{{"trace-dir", PathOf("secret/traces")}}, "--trace-dir"},
           {{{"socket", PathOf("secret")}}, "is not a socket"},
           {{{"socket", PathOf("elsewhere")}}, "takes a restart"}}) {
    Configure(changes);
    ASSERT_TRUE(Refuses(reason));
  }
  fs::remove(PathOf("settings"));
  ASSERT_TRUE(Refuses("settings: No such file"));
  EXPECT_TRUE(absl::StrContains(Scrape(first_.metrics_address()), "\nexpertd_reload_refused 1"));

  // The ports that it holds itself are no obstacle.
  Configure({{"node-name", "after"},
             {"peer-listen", first_.peer_address()},
             {"metrics", first_.metrics_address()}});
  ASSERT_TRUE(Replace(SIGUSR2));
  EXPECT_EQ(Ask().node(), "after");
  EXPECT_EQ(Ask().reload_error(), "");
  EXPECT_TRUE(Runs());
}

TEST_P(ReloadTest, IsRefusedForAProgramThatWouldNotWork) {
  fs::remove(PathOf("expertd"));
  ASSERT_TRUE(Refuses("No such file"));
  Write("expertd", "half a download");
  ASSERT_TRUE(Refuses("Permission denied"));
  fs::permissions(PathOf("expertd"), fs::perms::owner_all);
  ASSERT_TRUE(Refuses("Exec format error"));
  InstallScript("exit 0");
  ASSERT_TRUE(Refuses("has ended without a word"));
  InstallScript(R"(printf 'lacks a library \377' >&2; exit 127)");
  ASSERT_TRUE(Refuses("lacks a library"));
  InstallScript(absl::StrCat(ProgramPath("expertd"),
                             R"( "$@" | sed 's/successor [0-9]*/successor )", kProtocolVersion + 1,
                             "/'"));
  ASSERT_TRUE(Refuses(absl::StrCat("has protocol version ", kProtocolVersion + 1)));

  // One that hangs holds nothing up, and gives way to the next reload.
  InstallScript("echo $$ > " + PathOf("pid") + "; exec sleep 600");
  kill(program_->pid(), SIGUSR2);
  pid_t hung = 0;
  ASSERT_TRUE(Eventually([&] { return static_cast<bool>(std::ifstream(PathOf("pid")) >> hung); }));
  EXPECT_TRUE(Meet(ranks_));
  Install();
  ASSERT_TRUE(Replace(SIGUSR2));
  EXPECT_FALSE(IsRunning(hung));
  EXPECT_TRUE(Runs());
}

TEST_P(ReloadTest, KeepsWhatTheOperatorHasSetAsACrashDoes) {
  const auto order = [&](const auto& request) { return Stub(PathOf("s")).Call(request).status(); };
  ASSERT_OK(order(With<v1::SetTimeoutRequest>("group: 'g' timeout_ms: 77000")));
  ASSERT_OK(order(With<v1::MaskRequest>("group: 'g' rank: 1")));
  ASSERT_OK(order(v1::DrainRequest()));
  for (const int signal : {SIGUSR2, SIGKILL}) {
    ASSERT_TRUE(Replace(signal));
    ASSERT_TRUE(Runs());
    const v1::StatusResponse status = Ask();
    EXPECT_TRUE(status.draining());
    EXPECT_TRUE(Fails(order(JoinOf("new", 0, 1)), {"drain"}));
    EXPECT_EQ(status.peer_address(), first_.peer_address());
    EXPECT_EQ(status.metrics_address(), first_.metrics_address());
    EXPECT_EQ(status.groups(0).ranks(0).timeout_ms(), 77'000);
    EXPECT_NE(status.groups(0).ranks(1).masked(), "");
  }

  ASSERT_OK(order(With<v1::DrainRequest>("cancel: true")));
  ASSERT_TRUE(Replace(SIGKILL));
  EXPECT_FALSE(Ask().draining());
  // A rank that the operator has masked waits in a reset until the timeout, and is then told why.
  ASSERT_OK(order(With<v1::SetTimeoutRequest>("group: 'g' timeout_ms: 300")));
  EXPECT_TRUE(Fails(order(With<v1::ResetRequest>("session: '" + ranks_[1].joined.session() + "'")),
                    {"unmask"}));

  // A clean stop forgets a drain.
  ASSERT_OK(order(v1::DrainRequest()));
  kill(program_->pid(), SIGINT);
  ASSERT_OK(program_->Wait());
  Launch();
  ASSERT_TRUE(Eventually([&] { return Ask().pid() != 0; }));
  EXPECT_FALSE(Ask().draining());
}

TEST_P(InitTest, BringsBackWhatHasLastRunWhateverHasBecomeOfItsFiles) {
  Configure({{"node-name", "after"}});
  ASSERT_TRUE(Replace(SIGUSR2));
  Write("settings", "timeout = ");
  fs::remove(PathOf("secret"));
  fs::remove(PathOf("expertd"));
  for (int crash = 0; crash < 2; ++crash) {
    ASSERT_TRUE(Replace(SIGKILL));
    EXPECT_EQ(Ask().node(), "after");
    EXPECT_TRUE(Runs());
  }
  EXPECT_OK(Stub(PathOf("s")).Call(JoinOf("new", 0, 1)));

  Install();
  Configure({{"node-name", "mended"}});
  Write("secret", "correct horse battery");
  ASSERT_TRUE(Replace(SIGUSR2));
  EXPECT_EQ(Ask().node(), "mended");
}

TEST_P(InitTest, FallsBackIfASuccessorFailsAfterItsRehearsal) {
  InstallScript(R"([ "$1" = --rehearse ] && exec )" + ProgramPath("expertd") + R"( "$@"; exit 3)");
  ASSERT_TRUE(Replace(SIGUSR2));
  EXPECT_TRUE(absl::StrContains(Ask().reload_error(), "exited with status 3"));
  EXPECT_TRUE(Runs());
}

}  // namespace
}  // namespace expertd::test
