// The log never holds the daemon up, and nobody can flood it.

#include <fcntl.h>
#include <sys/mman.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "daemon/common/log_queue.h"
#include "daemon/common/refusal_log.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"

namespace expertd::test {
namespace {

std::string Gap(uint64_t lines) { return absl::StrCat("gap of ", lines, "\n"); }

class LogQueueTest : public testing::Test {
 protected:
  bool Shows(const std::string& expected) const {
    return Eventually([&] {
      std::ostringstream text;
      text << std::ifstream(absl::StrCat("/proc/self/fd/", file_.get())).rdbuf();
      return text.str() == expected;
    });
  }

  const Fd file_{memfd_create("log", MFD_CLOEXEC)};
  LogPipe pipe_{Fd(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0))};
};

TEST_F(LogQueueTest, DropsWhatDoesNotFitAndMarksThePlace) {
  std::string expected;
  for (const int flags : {0, O_NONBLOCK}) {
    fcntl(pipe_.writing_end(), F_SETFL, flags);
    LogQueue queue(pipe_.writing_end(), 8, Gap);
    pipe_.Stall();
    queue.Add("first\n");
    EXPECT_FALSE(queue.Flush(absl::Seconds(2)));
    for (const char* line : {"one\n", "too long\n", "two\n"}) queue.Add(line);
    EXPECT_EQ(queue.dropped(), 2);

    pipe_.Resume();
    EXPECT_TRUE(Eventually([&] { return queue.Flush(absl::Seconds(1)); }));
    queue.Add("later\n");
    expected += "first\none\ngap of 2\nlater\n";
    EXPECT_TRUE(Shows(expected));
  }
}

TEST_F(LogQueueTest, CountsLinesThatAFullDiskRefuses) {
  const Fd target(open("/dev/full", O_WRONLY | O_CLOEXEC));
  LogQueue queue(target.get(), 100, Gap);
  queue.Add("lost\n");
  ASSERT_TRUE(queue.Flush(absl::Minutes(1)));
  dup3(pipe_.writing_end(), target.get(), O_CLOEXEC);
  queue.Add("kept\n");
  EXPECT_TRUE(Shows("gap of 1\nkept\n"));
}

TEST(RefusalLogTest, PassesABurstAndThenOneLineInEachInterval) {
  RefusalLog log;
  const absl::Time start = absl::UnixEpoch();
  for (int line = 0; line < RefusalLog::kBurst; ++line) EXPECT_EQ(log.Admit(start), 0);
  for (int line = 0; line < 7; ++line) EXPECT_EQ(log.Admit(start), std::nullopt);
  EXPECT_EQ(log.Admit(start + RefusalLog::kInterval), 7);
  EXPECT_EQ(log.Admit(start + RefusalLog::kInterval), std::nullopt);
}

using LogTest = DaemonTest;

TEST_F(LogTest, AReaderThatStallsHoldsUpNoSupervisorEngineOrInit) {
  ASSERT_OK_AND_ASSIGN(daemon_, Daemon::Start({"--init", "--log-level", "debug"}, {}, true));
  daemon_->log_pipe().Stall();
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 2, "placement: PLACEMENT_DAEMON"));
  EXPECT_TRUE(Meet(ranks));
  const pid_t engine = StatusOfRank("g", 0).engine_pid();
  for (const int signal : {SIGUSR2, SIGKILL}) {
    const pid_t old = Status().pid();
    ASSERT_GT(old, 0);
    kill(old, signal);
    ASSERT_TRUE(Eventually([&] {
      const auto status = Stub(socket()).Call(v1::StatusRequest());
      return status.ok() && status->pid() != old;
    }));
    EXPECT_EQ(StatusOfRank("g", 0).engine_pid(), engine);
  }
  EXPECT_OK(daemon_->Stop());
  EXPECT_FALSE(IsRunning(engine));
}

TEST_F(LogTest, WhoeverIsRefusedCannotFloodIt) {
  const std::string self = absl::StrCat(geteuid());
  const std::string other = absl::StrCat(geteuid() + 1);
  const auto flood = [&](const std::vector<std::string>& flags, const auto& request,
                         const char* words) {
    constexpr int kTries = 150;
    Restart(flags);
    const absl::Time start = SteadyNow();
    for (int i = 0; i < kTries; ++i) ASSERT_FALSE(Stub(socket()).Call(request).ok());
    ASSERT_OK(daemon_->Stop());
    const std::string log = daemon_->Log();
    const std::vector<absl::string_view> around = absl::StrSplit(log, words);
    EXPECT_GE(std::ssize(around) - 1, RefusalLog::kBurst) << words;
    EXPECT_LE(std::ssize(around) - 1,
              RefusalLog::kBurst + (SteadyNow() - start) / RefusalLog::kInterval)
        << words;
    EXPECT_LT(log.size(), 64 << 10) << words;
  };
  v1::MaskRequest mask;
  mask.set_group(std::string(100'000, 'x'));
  flood({"--allow-uid", other}, v1::StatusRequest(), "denied pid");
  flood({}, JoinOf("g", 5, 2), "did not join");
  flood({"--allow-uid", self, "--admin-uid", other, "--log-format", "json"}, mask, "asked to mask");
}

}  // namespace
}  // namespace expertd::test
