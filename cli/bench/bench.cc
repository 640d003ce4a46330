// The parent process: it starts the daemon and the workers, and outlives them all.
#include "cli/bench/bench.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <map>

#include "absl/random/random.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/fd.h"
#include "base/status.h"
#include "cli/bench/private_daemon.h"
#include "cli/bench/team.h"
#include "cli/bench/worker.h"
#include "cli/common/process.h"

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
  std::map<pid_t, int> ranks;
  for (int rank = plan.first_rank(); rank < plan.first_rank() + plan.host_ranks(); ++rank) {
    const auto pid = Fork([&] {
      RunWorker(plan, team, rank);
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

/// A secret that only this process's children can read, for daemons that all run on this host.
absl::StatusOr<Fd> CreateSecret() {
  std::array<char, 24> random;
  Fd file(memfd_create("secret", 0));
  if (getentropy(random.data(), random.size()) != 0 || fchmod(file.get(), 0600) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a secret");
  }
  const std::string text = absl::BytesToHexString({random.data(), random.size()});
  if (write(file.get(), text.data(), text.size()) != std::ssize(text)) {
    return absl::ErrnoToStatus(errno, "cannot write a secret");
  }
  return file;
}

std::vector<std::string> DaemonFlags(const BenchOptions& options, int node, const Fd& secret) {
  std::vector<std::string> flags = options.daemon_flags;
  const auto add = [&](const std::string& flag, const absl::AlphaNum& value) {
    const auto given = [&](const std::string& word) { return word.starts_with(flag + "="); };
    if (std::ranges::none_of(flags, given)) flags.push_back(absl::StrCat(flag, "=", value));
  };
  if (options.node) {
    const std::string any = options.rendezvous.starts_with('[') ? "[::]:" : "0.0.0.0:";
    const std::string port = options.rendezvous.substr(options.rendezvous.rfind(':') + 1);
    add("--peer-listen", any + (node == 0 ? port : "0"));
    if (node == 0) add("--peer-advertise", options.rendezvous);
    if (!options.peer_secret_file.empty()) add("--peer-secret-file", options.peer_secret_file);
  } else if (options.nodes > 1) {
    add("--peer-listen", "127.0.0.1:0");
    add("--peer-secret-file", absl::StrCat("/proc/self/fd/", secret.get()));
    add("--node-name", absl::StrCat("node-", node));
  }
  return flags;
}

}  // namespace

absl::Status RunBench(const BenchOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(Plan plan, MakePlan(options));
  // Not the pid, which benches in two containers may have in common.
  const std::string unique = absl::StrFormat("bench-%08x", absl::Uniform<uint32_t>(absl::BitGen()));
  plan.group = !options.group.empty() ? options.group : options.node ? "bench" : unique;
  plan.sockets.assign(options.nodes, options.socket);
  EXPERTD_ASSIGN_OR_RETURN(const Team team, Team::Create(plan.host_ranks()));
  const InterruptOnSignal interrupts(team);
  if (!options.socket.empty()) return RunWorkers(plan, team);

  EXPERTD_ASSIGN_OR_RETURN(const Fd secret, CreateSecret());
  std::vector<std::unique_ptr<PrivateDaemon>> daemons;
  for (int node = 0; node < options.nodes; ++node) {
    if (node != options.node.value_or(node)) continue;
    EXPERTD_ASSIGN_OR_RETURN(daemons.emplace_back(),
                             PrivateDaemon::Start(DaemonFlags(options, node, secret),
                                                  absl::Milliseconds(options.timeout_ms)));
    plan.sockets[node] = daemons.back()->socket();
  }
  absl::Status status = RunWorkers(plan, team);
  if (absl::IsUnavailable(status) || absl::IsInternal(status)) {
    for (const auto& daemon : daemons) status = daemon->WithLog(status);
  }
  return status;
}

}  // namespace expertd::cli
