// Faults of every kind, at random moments, on three daemons and on one. EXPERTD_CHAOS_FAULTS,
// EXPERTD_CHAOS_SEED and EXPERTD_CHAOS_TIMEOUT_MS set how many, which, and the group's timeout.

#include <array>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "tests/recovery/fixture.h"
#include "tests/recovery/wires.h"
#include "tests/support/wall_clock.h"

namespace expertd::test {
namespace {

int64_t Setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::strtoll(text, nullptr, 10);
}

class Chaos : public ShapedTest {
 protected:
  /// Strikes the victim, and undoes what will not mend by itself. Returns a bit for each rank that
  /// may get an error.
  using Fault = absl::StatusOr<uint64_t> (Chaos::*)(int victim);

  std::vector<std::pair<std::string, Fault>> Faults() const {
    // On one node, a worker that runs its own commands needs no engine between resets.
    const bool needs_engine = nodes_ > 1 || GetParam().placement == EXPERTD_PLACEMENT_DAEMON;
    std::vector<std::pair<std::string, Fault>> faults = {
        {"kill a worker", &Chaos::KillWorker},
        {"stop a worker", &Chaos::StopWorker},
        {"delay a worker", &Chaos::DelayWorker},
        {"kill an engine", &Chaos::KillEngine},
        {"stop an engine", needs_engine ? &Chaos::StopEngine : &Chaos::StopIdleEngine},
        {"kill a supervisor", &Chaos::KillSupervisor},
        {"stop a supervisor", &Chaos::StopSupervisor},
        {"kill a worker and a supervisor", &Chaos::KillWorkerAndSupervisor},
        {"kill a worker or an engine in a reset", &Chaos::KillInReset},
        {"set a clock forward", &Chaos::SetClockForward},
        {"set a clock back", &Chaos::SetClockBack},
        {"stall a log", &Chaos::StallLog},
        {"reload bad settings", &Chaos::ReloadBadly}};
    if (nodes_ > 1) faults.emplace_back("kill a node", &Chaos::KillNode);
    if (wires_ == nullptr) return faults;
    faults.insert(faults.end(),
                  {{"cut a node's rows", &Chaos::CutData}, {"cut a node off", &Chaos::CutBoth}});
    return faults;
  }

  absl::StatusOr<uint64_t> KillWorker(int victim) {
    rank(victim).Signal(SIGKILL);
    if (Coin()) EXPERTD_RETURN_IF_ERROR(stage().AwaitSteps(Bit(victim)));
    Replace(victim);
    return 0;
  }

  absl::StatusOr<uint64_t> KillWorkerAndSupervisor(int victim) {
    const int node = Below(nodes_);
    Recover(false);
    // A node whose ranks wait with no supervisor for a whole timeout is rightly taken for lost.
    EXPERTD_RETURN_IF_ERROR(stage().SetTimeout(absl::Minutes(1)));
    stage().cluster().node(node).Kill();
    rank(victim).Signal(SIGKILL);
    EXPERTD_RETURN_IF_ERROR(stage().cluster().Restart(node));
    EXPERTD_RETURN_IF_ERROR(stage().AwaitSteps(Bit(victim)));
    Replace(victim);
    Recover(true);
    EXPERTD_RETURN_IF_ERROR(stage().AwaitSteps());
    EXPERTD_RETURN_IF_ERROR(stage().SetTimeout(timeout_));
    return 0;
  }

  absl::StatusOr<uint64_t> KillInReset(int victim) {
    const bool engine = Coin();
    const pid_t pid = engine ? stage().EnginePid(victim) : rank(victim).pid();
    rank(Below(stage().ranks())).Tell(Order::kReset);
    absl::SleepFor(absl::Milliseconds(Below(100)));
    EXPERTD_RETURN_IF_ERROR(Send(pid, SIGKILL));
    if (!engine) Replace(victim);
    // On one node steps go on without an engine, so they do not show that its loss is over.
    if (Soon([&] { return !IsRunning(pid) && stage().EnginePid(victim) != pid; }))
      return Bit(victim);
    return absl::InternalError("it outlives SIGKILL");
  }

  absl::StatusOr<uint64_t> StopWorker(int victim) { return Stop(rank(victim).pid(), victim); }
  absl::StatusOr<uint64_t> StopEngine(int victim) {
    return Stop(stage().EnginePid(victim), victim);
  }

  absl::StatusOr<uint64_t> StopIdleEngine(int victim) {
    return Delay(stage().EnginePid(victim), 2 * timeout_);
  }
  absl::StatusOr<uint64_t> DelayWorker(int victim) {
    return Delay(rank(victim).pid(), timeout_ / 4);
  }
  absl::StatusOr<uint64_t> StopSupervisor(int victim) {
    return Delay(stage().cluster().node(stage().node_of(victim)).pid(), 2 * timeout_);
  }

  absl::StatusOr<uint64_t> KillEngine(int victim) {
    const int64_t errors = rank(victim)->errors;
    EXPERTD_RETURN_IF_ERROR(Send(stage().EnginePid(victim), SIGKILL));
    if (Soon([&] { return rank(victim)->errors > errors; })) return Bit(victim);
    return absl::InternalError("the worker has had no error");
  }

  absl::StatusOr<uint64_t> KillSupervisor(int victim) {
    stage().cluster().node(stage().node_of(victim)).Kill();
    if (Coin()) EXPERTD_RETURN_IF_ERROR(stage().AwaitSteps());
    EXPERTD_RETURN_IF_ERROR(stage().cluster().Restart(stage().node_of(victim)));
    return 0;
  }

  absl::StatusOr<uint64_t> KillNode(int victim) {
    const int node = stage().node_of(victim);
    stage().KillDaemon(node);
    EXPERTD_RETURN_IF_ERROR(stage().AwaitSteps(RanksOf(node)));
    EXPERTD_RETURN_IF_ERROR(stage().cluster().Restart(node));
    for (int i = 0; i < ranks_each_; ++i) Replace(node * ranks_each_ + i);
    return 0;
  }

  absl::StatusOr<uint64_t> CutData(int victim) { return Cut(victim, {Wires::Link::kData}); }
  absl::StatusOr<uint64_t> CutBoth(int victim) {
    return Cut(victim, {Wires::Link::kData, Wires::Link::kControl});
  }

  /// No wait may end early, so a worker that is merely late is not masked.
  absl::StatusOr<uint64_t> SetClockForward(int victim) {
    EXPERTD_RETURN_IF_ERROR(Send(rank(victim).pid(), SIGSTOP));
    absl::SleepFor(timeout_ / 8);
    clocks_[Below(nodes_)].Step(absl::Minutes(1 + Below(600)));
    return DelayWorker(victim);
  }

  /// No wait may end late, so a worker that stops is masked.
  absl::StatusOr<uint64_t> SetClockBack(int victim) {
    clocks_[Below(nodes_)].Step(-absl::Minutes(1 + Below(600)));
    return StopWorker(victim);
  }

  absl::StatusOr<uint64_t> StallLog(int victim) {
    LogPipe& log = stage().cluster().node(stage().node_of(victim)).log_pipe();
    log.Stall();
    const absl::Cleanup resume = [&] { log.Resume(); };
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t guilty,
                             Coin() ? KillWorker(victim) : KillEngine(victim));
    EXPERTD_RETURN_IF_ERROR(stage().AwaitSteps());
    return guilty;
  }

  absl::StatusOr<uint64_t> ReloadBadly(int victim) {
    const int node = stage().node_of(victim);
    const std::string mark = absl::StrCat("/dev/null/", random_());
    // A key that is unknown, a value that is malformed, and one that cannot be acted on.
    const std::array keys = {"'" + mark + "'", std::string("timeout"), std::string("trace-dir")};
    std::ofstream(settings_) << keys[Below(keys.size())] << " = '" << mark << "'\n";
    const absl::Cleanup mend = [&] { std::filesystem::resize_file(settings_, 0); };
    EXPERTD_RETURN_IF_ERROR(Send(stage().cluster().node(node).pid(), SIGUSR2));
    if (Soon([&] { return absl::StrContains(stage().Status(node).reload_error(), mark); }))
      return 0;
    return absl::InternalError("the reload has not been refused");
  }

  absl::Status Strike(const std::string& name, Fault fault) {
    errors_.clear();
    for (int number = 0; number < stage().ranks(); ++number)
      errors_.push_back(rank(number)->errors);
    absl::SleepFor(absl::Microseconds(Below(10'000)));
    const int victim = Below(stage().ranks());
    stage().Mark(absl::StrCat(name, ", with the victim ", victim));
    const absl::StatusOr<uint64_t> guilty = (this->*fault)(victim);
    Recover(true);
    absl::Status status = guilty.ok() ? stage().AwaitSteps() : guilty.status();
    for (int number = 0; number < stage().ranks() && status.ok(); ++number) {
      if ((*guilty & Bit(number)) != 0 || rank(number)->errors == errors_[number]) continue;
      status = absl::InternalError(
          absl::StrCat("rank ", number, " is innocent, but got: ", rank(number)->message));
    }
    if (status.ok() && !Soon([this] { return AllInTouch(); }))
      status = absl::InternalError("daemons are out of touch");
    return status;
  }

  void ExpectNoLeak(int fds_at_most) {
    std::vector<pid_t> engines(stage().ranks());
    for (int number = 0; number < stage().ranks(); ++number)
      engines[number] = stage().EnginePid(number);
    for (int node = 0; node < nodes_; ++node) {
      const pid_t daemon = stage().cluster().node(node).pid();
      EXPECT_LE(UsageOf(daemon).children, ranks_each_);
      EXPECT_TRUE(Soon([&] { return UsageOf(daemon).fds <= fds_at_most; })) << UsageOf(daemon).fds;
    }
    for (int number = 0; number < stage().ranks(); ++number) rank(number).Tell(Order::kLeave);
    for (int number = 0; number < stage().ranks(); ++number)
      EXPECT_OK(rank(number).program().Wait());
    for (const pid_t engine : engines) EXPECT_FALSE(IsRunning(engine));
    for (int node = 0; node < nodes_; ++node) {
      EXPECT_TRUE(Soon([&] { return stage().Status(node).groups().empty(); }));
      EXPECT_TRUE(std::filesystem::is_empty(stage().cluster().node(node).socket() + ".engines"));
    }
    EXPECT_OK(stage().cluster().Stop());
  }

  void LayWires() {
    if (auto wires = Wires::Create(nodes_); wires.ok()) {
      wires_ = *std::move(wires);
    } else {
      std::cout << "no link is cut, for want of namespaces: " << wires.status().message() << '\n';
    }
  }

  /// Gives each daemon a clock, a pipe for its log and a settings file.
  ClusterOptions Surround() {
    ClusterOptions cluster = wires_ != nullptr ? wires_->Options() : ClusterOptions();
    std::ofstream(settings_).flush();
    cluster.flags.insert(cluster.flags.end(), {"--adopt-within", "1m", "--config", settings_});
    cluster.piped_logs = true;
    clocks_.resize(nodes_);
    cluster.prefix = [this, within = cluster.prefix](int node) {
      std::vector<std::string> words = within ? within(node) : std::vector<std::string>();
      std::ranges::copy(clocks_[node].Prefix(), std::back_inserter(words));
      return words;
    };
    return cluster;
  }

  void TearDown() override {
    ShapedTest::TearDown();
    std::filesystem::remove(settings_);
  }

  int Below(int limit) { return static_cast<int>(random_() % limit); }

  const int nodes_ = GetParam().nodes;
  const int ranks_each_ = GetParam().ranks_each;
  const int64_t seed_ = Setting("EXPERTD_CHAOS_SEED", 1);
  const absl::Duration timeout_ = absl::Milliseconds(Setting("EXPERTD_CHAOS_TIMEOUT_MS", 3000));
  std::unique_ptr<Wires> wires_;

 private:
  bool Coin() { return Below(2) == 0; }
  uint64_t RanksOf(int node) const { return (Bit(ranks_each_) - 1) << node * ranks_each_; }

  static absl::Status Send(pid_t pid, int signal) {
    return pid > 0 && kill(pid, signal) == 0 ? absl::OkStatus()
                                             : absl::NotFoundError("no such process");
  }

  void Recover(bool on) {
    for (int number = 0; number < stage().ranks(); ++number) rank(number)->recovers = on;
  }

  bool AllInTouch() {
    for (int node = 0; node < nodes_; ++node) {
      const v1::GroupStatus group = stage().Group(node);
      for (const v1::RankStatus& status : group.ranks()) {
        if (status.state() != v1::RANK_STATE_ACTIVE) return false;
      }
    }
    return true;
  }

  void Replace(int victim) {
    stage().Cast(victim);
    errors_[victim] = 0;
  }

  absl::StatusOr<uint64_t> Stop(pid_t pid, int victim) {
    Recover(false);
    EXPERTD_RETURN_IF_ERROR(Send(pid, SIGSTOP));
    absl::Status status = stage().AwaitSteps(Bit(victim));
    status.Update(Send(pid, SIGCONT));
    EXPERTD_RETURN_IF_ERROR(status);
    return Bit(victim);
  }

  absl::StatusOr<uint64_t> Delay(pid_t pid, absl::Duration most) {
    EXPERTD_RETURN_IF_ERROR(Send(pid, SIGSTOP));
    absl::SleepFor(most * Below(100) / 100);
    EXPERTD_RETURN_IF_ERROR(Send(pid, SIGCONT));
    return 0;
  }

  absl::StatusOr<uint64_t> Cut(int victim, const std::vector<Wires::Link>& links) {
    const int node = stage().node_of(victim);
    Recover(false);
    for (const Wires::Link link : links) EXPERTD_RETURN_IF_ERROR(wires_->Set(node, link, false));
    EXPERTD_RETURN_IF_ERROR(stage().AwaitSteps(RanksOf(node)));
    for (const Wires::Link link : links) EXPERTD_RETURN_IF_ERROR(wires_->Set(node, link, true));
    return RanksOf(node);
  }

  const std::string settings_ = absl::StrCat(testing::TempDir(), "chaos-", getpid(), ".toml");
  std::deque<WallClock> clocks_;
  std::mt19937_64 random_{static_cast<uint64_t>(seed_)};
  /// By rank, before the present fault.
  std::vector<int64_t> errors_;
};

INSTANTIATE_TEST_SUITE_P(
    , Chaos,
    testing::Values(StageShape{"three_daemons", 3, 2, EXPERTD_PLACEMENT_INLINE},
                    StageShape{"one_daemon_inline", 1, 4, EXPERTD_PLACEMENT_INLINE},
                    StageShape{"one_daemon_served", 1, 4, EXPERTD_PLACEMENT_DAEMON}),
    [](const auto& test) { return test.param.name; });

TEST_P(Chaos, NoHangWrongBlameLeakOrWrongResult) {
  SCOPED_TRACE(absl::StrCat("seed ", seed_, ", timeout ", absl::FormatDuration(timeout_)));
  if (nodes_ > 1) LayWires();
  ASSERT_OK(Begin({.timeout = timeout_, .cluster = Surround()}));
  // Connections to peers come and go, and an adopted engine takes one more.
  const int fds_at_most = UsageOf(stage().cluster().node(0).pid()).fds + 8;

  auto faults = Faults();
  std::map<std::string, int> struck;
  const int64_t count = Setting("EXPERTD_CHAOS_FAULTS", std::ssize(faults));
  for (int64_t number = 0; number < count; ++number) {
    // Each round has every kind once, in an order of its own.
    const auto place = static_cast<int>(number % std::ssize(faults));
    std::swap(faults[place], faults[place + Below(static_cast<int>(faults.size()) - place)]);
    const auto& [name, fault] = faults[place];
    const std::string title = absl::StrCat("fault ", number, ": ", name);
    ASSERT_OK(Strike(title, fault)) << title;
    ASSERT_EQ(stage().wrong(), 0) << title;
    ++struck[name];
    if (number % 50 == 49) std::cout << number + 1 << " faults\n" << std::flush;
  }
  for (const auto& [name, times] : struck) std::cout << times << " times: " << name << '\n';
  ExpectNoLeak(fds_at_most);
}

}  // namespace
}  // namespace expertd::test
