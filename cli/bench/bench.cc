// The parent process: it starts the daemon and the workers, and outlives them all.
#include "cli/bench/bench.h"

#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <map>

#include "absl/random/random.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "cli/bench/private_daemon.h"
#include "cli/bench/process.h"
#include "cli/bench/team.h"
#include "cli/bench/worker.h"

namespace expertd::cli {
namespace {

/// While it lives, signals that would end this process, or one forked from it, interrupt the team.
class InterruptOnSignal {
 public:
  explicit InterruptOnSignal(const Team& team) {
    team_ = &team;
    for (int signal : kSignals) std::signal(signal, [](int) { team_->Interrupt(); });
  }
  InterruptOnSignal(const InterruptOnSignal&) = delete;
  InterruptOnSignal& operator=(const InterruptOnSignal&) = delete;
  ~InterruptOnSignal() {
    for (int signal : kSignals) std::signal(signal, SIG_DFL);
  }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  static inline const Team* team_ = nullptr;
};

/// Workers are never killed: under MPS that would fault every other client of the GPU. They leave
/// at the team's next meeting, or when their operation times out.
absl::Status RunWorkers(const Plan& plan, const Team& team) {
  // Not the pid, which benches in two containers may have in common.
  const std::string group = absl::StrFormat("bench-%08x", absl::Uniform<uint32_t>(absl::BitGen()));
  std::map<pid_t, int> ranks;
  for (int rank = 0; rank < plan.ranks; ++rank) {
    const auto pid = Fork([&] {
      RunWorker(plan, team, group, rank);
      return EXIT_SUCCESS;
    });
    if (!pid.ok()) {
      team.Fail(pid.status());
      break;
    }
    ranks[*pid] = rank;
  }
  while (!ranks.empty()) {
    // Only workers are reaped here; a private daemon stays its owner's to reap.
    std::erase_if(ranks, [&](const auto& worker) {
      int wait_status = 0;
      if (waitpid(worker.first, &wait_status, WNOHANG) == 0) return false;
      if (wait_status != 0) {
        team.Fail(absl::InternalError(
            absl::StrFormat("rank %d %s", worker.second, DescribeExit(wait_status))));
      }
      return true;
    });
    absl::SleepFor(absl::Milliseconds(20));
  }
  return team.failure();
}

}  // namespace

absl::Status RunBench(const BenchOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(Plan plan, MakePlan(options));
  EXPERTD_ASSIGN_OR_RETURN(const Team team, Team::Create(plan.ranks));
  const InterruptOnSignal interrupts(team);
  if (!options.socket.empty()) return RunWorkers(plan, team);

  EXPERTD_ASSIGN_OR_RETURN(const auto daemon,
                           PrivateDaemon::Start(absl::Milliseconds(options.timeout_ms)));
  plan.options.socket = daemon->socket();
  const absl::Status status = RunWorkers(plan, team);
  const bool daemon_may_know = absl::IsUnavailable(status) || absl::IsInternal(status);
  return daemon_may_know ? daemon->WithLog(status) : status;
}

}  // namespace expertd::cli
