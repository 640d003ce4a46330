#include <sys/resource.h>
#include <sys/socket.h>

#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "kernels/abi/limits.h"
#include "proto/unix_socket.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"

namespace expertd::test {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

class ResourceTest : public DaemonTest {
 protected:
  /// Two joins, ended by Leave or by closing the connections. The fd tokens go unused.
  void Cycle(int round) {
    const char* placement = round % 4 < 2 ? "INLINE" : "DAEMON";
    ASSERT_OK_AND_ASSIGN(const auto ranks,
                         JoinAll(absl::StrCat("g", round), 2,
                                 absl::StrCat("placement: PLACEMENT_", placement,
                                              " protocol_version: ", kProtocolVersion)));
    ASSERT_TRUE(Meet(ranks));
    if (round % 2 == 0) {
      for (const Rank& rank : ranks) ASSERT_OK(rank.Call<v1::LeaveRequest>());
    }
  }

  /// The supervisor's, once it has no group and is down to `fds` descriptors.
  Usage Settle(int fds) {
    EXPECT_TRUE(Eventually([&] { return Status().groups().empty(); }));
    Usage usage;
    Eventually([&] { return (usage = UsageOf(daemon_->pid())).fds <= fds; });
    return usage;
  }

  /// The part of a core that the processes use in a few quiet seconds.
  static double IdleShare(const std::vector<pid_t>& pids) {
    const auto used = [&] {
      absl::Duration sum;
      for (const pid_t pid : pids) sum += UsageOf(pid).cpu;
      return sum;
    };
    absl::SleepFor(absl::Milliseconds(500));
    const absl::Time start = absl::Now();
    const absl::Duration before = used();
    absl::SleepFor(absl::Seconds(3));
    const double share = absl::FDivDuration(used() - before, absl::Now() - start);
    std::cout << absl::StrFormat("%d processes use %.4f%% of a core\n", pids.size(), 100 * share);
    return share;
  }
};

TEST_F(ResourceTest, TwoHundredJoinsAndLeavesLeakNothing) {
  ASSERT_TRUE(Eventually([&] { return daemon_->Log().find("listening") != std::string::npos; }));
  // The connection that found the daemon ready may still be closing.
  int fds = -1;
  ASSERT_TRUE(Eventually([&] {
    absl::SleepFor(absl::Milliseconds(500));
    const int earlier = std::exchange(fds, UsageOf(daemon_->pid()).fds);
    return fds == earlier;
  }));
  // gRPC's threads and the allocator's arenas grow to their working size first.
  const int warm = kSanitized ? 4 : 20;
  for (int round = 0; round < warm; ++round) ASSERT_NO_FATAL_FAILURE(Cycle(round));
  const Usage before = Settle(fds);
  for (int round = warm; round < (kSanitized ? 16 : 120); ++round)
    ASSERT_NO_FATAL_FAILURE(Cycle(round));
  const Usage after = Settle(fds);

  for (const Usage& usage : {before, after}) {
    std::cout << absl::StrFormat("%d fds, %d children, %d threads, %d mappings, %d KiB resident\n",
                                 usage.fds, usage.children, usage.threads, usage.mappings,
                                 usage.resident_kib);
  }
  EXPECT_EQ(after.fds, fds);
  EXPECT_EQ(after.children, 0);
  // gRPC keeps a bounded number of idle threads, where a leak would add one or more for each join.
  EXPECT_LT(after.threads, before.threads + 20);
  // Sanitizers hold freed memory back, and find leaks themselves when the daemon exits.
  if (kSanitized) return;
  EXPECT_LT(after.mappings, before.mappings + 100);
  EXPECT_LT(after.resident_kib, before.resident_kib + 2048);
}

TEST_F(ResourceTest, AClientThatLeaksConnectionsIsTurnedAwayUntilItClosesThem) {
  constexpr int kBound = 1024;
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  if (kSanitized || limit.rlim_max < 4 * kBound) GTEST_SKIP() << "skipped: it takes many threads";
  limit.rlim_cur = limit.rlim_max;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);

  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 2));
  ASSERT_OK_AND_ASSIGN(const sockaddr_un address, UnixAddress(socket()));
  std::vector<Fd> leaked(kBound);
  for (Fd& fd : leaked) {
    fd = Fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    ASSERT_EQ(connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  }
  EXPECT_TRUE(daemon_->Logs("1024 connections are open already"));
  EXPECT_TRUE(Meet(ranks));

  leaked.clear();
  EXPECT_TRUE(Eventually([&] { return UsageOf(daemon_->pid()).threads < kBound / 4; }));
  EXPECT_OK(Stub(socket()).Call(v1::StatusRequest()));
}

TEST_F(ResourceTest, AnIdleDaemonUsesUnderAHundredthOfACore) {
  EXPECT_LT(IdleShare({daemon_->pid()}), 0.01);
}

TEST_F(ResourceTest, SoDoesOneWithIdleGroups) {
  ASSERT_OK_AND_ASSIGN(const auto inlined, JoinAll("inline", 2));
  ASSERT_OK_AND_ASSIGN(const auto served, JoinAll("daemon", 2, "placement: PLACEMENT_DAEMON"));
  ASSERT_TRUE(Meet(inlined));
  ASSERT_TRUE(Meet(served));
  std::vector<pid_t> pids = {daemon_->pid()};
  for (const char* group : {"inline", "daemon"}) {
    for (const int rank : {0, 1}) pids.push_back(StatusOfRank(group, rank).engine_pid());
  }
  EXPECT_LT(IdleShare(pids), 0.01);
}

}  // namespace
}  // namespace expertd::test
