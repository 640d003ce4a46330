// Signals, forks, leaving and a daemon that stands still, as they meet calls that are under way.

#include <pthread.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <functional>
#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "tests/client/library.h"
#include "tests/support/eventually.h"

namespace expertd::test {
namespace {

using absl::StatusCode;
using std::chrono::milliseconds;

/// No wait that these tests end could end by itself before CTest's own limit.
constexpr int64_t kLongTimeoutMs = 3'600'000;

class ClientInterruption : public ClientLibrary {
 protected:
  ClientInterruption() { options_.timeout_ms = kLongTimeoutMs; }

  void Interrupt() { std::atomic_ref<int32_t>(word_).store(1); }

  /// Returns what lets the supervisor go on.
  [[nodiscard]] auto StopDaemon() const {
    int status = 0;
    EXPECT_EQ(kill(daemon_->pid(), SIGSTOP), 0);
    EXPECT_EQ(waitpid(daemon_->pid(), &status, WUNTRACED), daemon_->pid());
    return absl::Cleanup([pid = daemon_->pid()] { kill(pid, SIGCONT); });
  }

  template <class Call>
  static auto StartWaiting(Call call) {
    auto result = std::async(std::launch::async, call);
    EXPECT_EQ(result.wait_for(milliseconds(100)), std::future_status::timeout);
    return result;
  }

  int32_t word_ = 0;
};

TEST_F(ClientInterruption, EndsAJoinThatWaitsForAPeerOrForADaemon) {
  options_.ranks = 2;
  options_.interrupt = &word_;
  expertd_join_options nowhere = options_;
  const std::string missing = daemon_->socket() + ".missing";
  nowhere.socket = missing.c_str();
  auto for_peer = StartWaiting([&] { return Group::Join(options_); });
  auto for_daemon = StartWaiting([&] { return Group::Join(nowhere); });
  Interrupt();
  EXPECT_TRUE(Fails(for_peer.get(), StatusCode::kCancelled, {"interrupted"}));
  EXPECT_TRUE(Fails(for_daemon.get(), StatusCode::kCancelled, {"interrupted"}));

  options_.interrupt = nullptr;
  auto [first, second] = JoinPair();
  EXPECT_OK(first.Ping());
}

TEST_F(ClientInterruption, EndsAnOperationAndACallToAStoppedDaemon) {
  options_.interrupt = &word_;
  auto pair = JoinPair();
  auto operation = StartWaiting([&] { return pair.first.Barrier(); });
  ASSERT_TRUE(Eventually([&] { return StatusOfRank(0).lanes(0).has_waiting_for(); }));
  const auto resume = StopDaemon();
  auto call = StartWaiting([&] { return pair.first.Allocate(8); });
  Interrupt();
  EXPECT_OK(operation.get());
  EXPECT_TRUE(Fails(pair.first.Quiet(), StatusCode::kCancelled, {"barrier"}));
  EXPECT_TRUE(Fails(call.get(), StatusCode::kCancelled, {"interrupted"}));
  EXPECT_TRUE(Fails(pair.first.Ping(), StatusCode::kCancelled, {"interrupted"}));
  EXPECT_TRUE(Fails(pair.first.Leave(), StatusCode::kCancelled, {"leaving"}));
  pair.second.Leave().IgnoreError();
}

TEST_F(ClientInterruption, EachCallGivesUpOnAStoppedDaemon) {
  options_.timeout_ms = 2000;
  const std::vector<std::function<absl::Status(Group&)>> calls = {
      [](Group& group) { return group.Allocate(8).status(); },
      [](Group& group) { return group.Reset(); }, [](Group& group) { return group.Mask(0); },
      [](Group& group) { return group.Leave(); },
      [&](Group& /*group*/) { return Group::Join(options_).status(); }};
  std::vector<Group> groups;
  for (size_t index = 0; index < calls.size(); ++index) {
    const std::string name = std::to_string(index);
    expertd_join_options options = options_;
    options.group = name.c_str();
    groups.push_back(Group::Join(options).value());
  }
  const auto resume = StopDaemon();
  std::vector<std::future<absl::Status>> results;
  results.reserve(calls.size());
  for (size_t index = 0; index < calls.size(); ++index) {
    results.push_back(std::async(std::launch::async, calls[index], std::ref(groups[index])));
  }
  for (auto& result : results) {
    EXPECT_TRUE(Fails(result.get(), {daemon_->socket(), "did not answer in 2s"}));
  }
}

TEST_F(ClientInterruption, AResetOutlastsTheTimeoutWhileTheDaemonAnswers) {
  options_.timeout_ms = 2000;
  options_.policy = EXPERTD_POLICY_MASK;
  auto pair = JoinPair();
  ASSERT_OK(pair.first.Mask(1));
  auto reset = std::async(std::launch::async, [&] { return pair.first.Reset(kLongTimeoutMs); });
  ASSERT_EQ(reset.wait_for(milliseconds(3000)), std::future_status::timeout);
  EXPECT_OK(pair.second.Reset());
  EXPECT_OK(reset.get());
}

TEST_F(ClientInterruption, ACallWaitsForANewSupervisorOnlyForTheTimeout) {
  options_.timeout_ms = 2000;
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  daemon_->Kill();
  EXPECT_TRUE(Fails(group.Allocate(8), StatusCode::kUnavailable, {"no other has come in 2s"}));
  ASSERT_OK(daemon_->Restart({}));
  EXPECT_OK(group.Allocate(8));
}

TEST_F(ClientInterruption, LeavingOutlastsTheSupervisorThatItWasSentTo) {
  auto pair = JoinPair();
  StopDaemon().Cancel();  // It never goes on.
  auto leaving = StartWaiting([&] { return pair.first.Leave(); });
  daemon_->Kill();
  ASSERT_OK(daemon_->Restart({}));
  EXPECT_OK(leaving.get());
  EXPECT_EQ(StatusOfRank(0).state(), v1::RANK_STATE_LEFT);
}

TEST_F(ClientInterruption, CancelTellsPeersAndKeepsTheWindowFromAReplacement) {
  options_.policy = EXPERTD_POLICY_MASK;
  auto pair = JoinPair();
  ASSERT_OK_AND_ASSIGN(void* memory, pair.first.Allocate(sizeof(int)));
  *static_cast<int*>(memory) = 7;
  auto waiting = StartWaiting([&] { return pair.second.Barrier(); });
  EXPECT_OK(pair.first.Cancel());
  EXPECT_OK(waiting.get());
  EXPECT_OK(pair.second.Quiet());
  EXPECT_TRUE(Fails(pair.first.Ping(), StatusCode::kCancelled, {"leaving"}));

  auto replacement = StartWaiting([&] { return Group::Join(options_); });
  EXPECT_EQ(replacement.wait_for(milliseconds(300)), std::future_status::timeout);
  EXPECT_EQ(pair.second.Waiting(), 0);
  EXPECT_EQ(*static_cast<int*>(memory), 7);
  EXPECT_OK(pair.first.Leave());
  ASSERT_TRUE(Eventually([&] { return pair.second.Waiting() == 1; }));
  EXPECT_OK(pair.second.Reset());
  EXPECT_OK(replacement.get());
}

TEST_F(ClientInterruption, AGroupThatWasLeftIsNotTakenForALaterOne) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  expertd_group* left = group.get();
  ASSERT_OK(group.Leave());
  ASSERT_OK_AND_ASSIGN(Group later, Group::Join(options_));
  for (const auto call : {expertd_check, expertd_cancel, expertd_leave}) {
    EXPECT_TRUE(Fails(ToStatus(call(left)), StatusCode::kFailedPrecondition, {"has left"}));
  }
  EXPECT_OK(later.Ping());
}

/// Returns whether `body` has held in a forked child.
template <class Body>
bool HoldsInAChild(Body body) {
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST_F(ClientInterruption, AForkedChildIsRefusedAndHarmsNothing) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  const auto says_fork = [](const absl::Status& status) {
    return absl::IsFailedPrecondition(status) && absl::StrContains(status.message(), "forked");
  };
  EXPECT_TRUE(HoldsInAChild([&] {
    return says_fork(group.Ping()) && says_fork(group.Cancel()) && says_fork(group.Leave()) &&
           says_fork(Group::Join(options_).status());
  }));
  EXPECT_OK(group.Ping());
  EXPECT_OK(group.Quiet());
}

/// Threads that call two ranks without a pause, until their calls fail.
class Callers {
 public:
  Callers(expertd_group* first, expertd_group* second) {
    for (expertd_group* group : {first, second}) {
      for (const int lane : {0, 1}) Start([group, lane] { return Meet(group, lane); });
      Start([group] { return UseHeap(group); });
    }
  }

  void Signal(size_t choice) {
    pthread_kill(threads_[choice % threads_.size()].native_handle(), SIGUSR1);
  }
  int failed() const { return failed_; }
  bool all_failed() const { return failed_ == std::ssize(threads_); }

 private:
  static bool Meet(expertd_group* group, int lane) {
    const expertd_launch launch{.lane = lane};
    return expertd_barrier(group, &launch) == EXPERTD_OK &&
           expertd_quiet_lane(group, lane, nullptr) == EXPERTD_OK;
  }

  static bool UseHeap(expertd_group* group) {
    void* buffer = nullptr;
    return expertd_alloc(group, 64, &buffer) == EXPERTD_OK &&
           expertd_free(group, buffer) == EXPERTD_OK;
  }

  template <class Call>
  void Start(Call call) {
    threads_.emplace_back([this, call] {
      while (call()) continue;
      ++failed_;
    });
  }

  std::atomic<int> failed_ = 0;
  std::vector<std::jthread> threads_;
};

ptrdiff_t OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_F(ClientInterruption, TenThousandDisturbances) {
  constexpr int kRounds = 50;
  constexpr int kEach = 200;
  struct sigaction without_restart {};
  without_restart.sa_handler = [](int /*signal*/) {};
  ASSERT_EQ(sigaction(SIGUSR1, &without_restart, nullptr), 0);
  // This keeps gRPC running, whose own descriptors would otherwise come and go.
  expertd_join_options other = options_;
  other.group = "other";
  ASSERT_OK_AND_ASSIGN(const Group bystander, Group::Join(other));
  const ptrdiff_t descriptors = OpenDescriptors();
  options_.interrupt = &word_;
  std::mt19937 random(17);

  for (int round = 0; round < kRounds; ++round) {
    SCOPED_TRACE(round);
    word_ = 0;
    options_.placement = round % 2 == 0 ? EXPERTD_PLACEMENT_INLINE : EXPERTD_PLACEMENT_DAEMON;
    auto pair = JoinPair();
    Callers callers(pair.first.get(), pair.second.get());
    for (int event = 1; event < kEach; ++event) {
      if (const size_t choice = random() % 100; choice < 1) {
        EXPECT_TRUE(HoldsInAChild([] { return true; }));
      } else if (choice < 10) {
        EXPECT_TRUE(Fails(pair.first.Allocate(1 << 20), StatusCode::kResourceExhausted, {"heap"}));
      } else {
        callers.Signal(choice);
        std::this_thread::yield();
      }
    }
    EXPECT_EQ(callers.failed(), 0);
    if (const size_t choice = random() % 8; choice == 0) {
      Interrupt();
      EXPECT_TRUE(Eventually([&] { return callers.all_failed(); }));
    } else if (choice < 4) {
      EXPECT_OK(pair.first.Cancel());
    }
    auto racing = std::async(std::launch::async, expertd_cancel, pair.second.get());
    pair.first.Leave().IgnoreError();
    pair.second.Leave().IgnoreError();
  }
  EXPECT_TRUE(Eventually([&] { return OpenDescriptors() <= descriptors; }));
}

}  // namespace
}  // namespace expertd::test
