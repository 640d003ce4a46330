#include "daemon/init.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "daemon/common/log.h"
#include "daemon/common/process.h"
#include "daemon/supervisor/run.h"

namespace expertd {
namespace {

/// Holds the pid of the init, which is the supervisor's parent.
constexpr char kInitVariable[] = "EXPERTD_INIT";
/// Keeps a supervisor that dies at once from taking a core.
constexpr absl::Duration kLeastLife = absl::Milliseconds(200);

absl::StatusOr<pid_t> Start(const std::string& program, char** argv) {
  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, "cannot start a supervisor");
  if (pid > 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  execv(program.c_str(), argv);
  Log(LogLevel::kError, absl::ErrnoToStatus(errno, "cannot run " + program).message());
  _exit(1);
}

}  // namespace

bool IsUnderInit() {
  const char* init = std::getenv(kInitVariable);
  return init != nullptr && init == std::to_string(getppid());
}

absl::StatusOr<int> RunInit(char** argv) {
  // By its path, so that a program which has been replaced takes effect.
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  setenv(kInitVariable, std::to_string(getpid()).c_str(), 1);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // Each supervisor inherits the mask, so a signal that comes early waits for it.
  const sigset_t signals = BlockSignals();

  absl::Time started = absl::Now();
  EXPERTD_ASSIGN_OR_RETURN(pid_t supervisor, Start(program, argv));
  for (int stop = 0;;) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal == SIGINT || signal == SIGTERM) stop = signal;
    if (signal > 0 && signal != SIGCHLD) kill(supervisor, signal);
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended != supervisor) continue;
      if (WIFEXITED(status) && WEXITSTATUS(status) != kHandedOver) return WEXITSTATUS(status);
      Log(WIFEXITED(status) ? LogLevel::kInfo : LogLevel::kError,
          absl::StrCat("the supervisor ",
                       WIFEXITED(status) ? "has handed over" : DescribeExit(status),
                       "; starting another"));
      absl::SleepFor(std::min(kLeastLife, started + kLeastLife - absl::Now()));
      started = absl::Now();
      EXPERTD_ASSIGN_OR_RETURN(supervisor, Start(program, argv));
      if (stop != 0) kill(supervisor, stop);
    }
  }
}

}  // namespace expertd
