#include "cli/bench/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_format.h"

namespace expertd::cli {

absl::StatusOr<pid_t> Fork(absl::FunctionRef<int()> body) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start a process");
  if (child > 0) return child;
  setpgid(0, 0);
  // Outside the foreground group, a write to a terminal with `tostop` would stop the child.
  std::signal(SIGTTOU, SIG_IGN);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  _exit(getppid() == parent ? body() : EXIT_FAILURE);
}

std::string DescribeExit(int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    return absl::StrFormat("was ended by signal %d (%s)", WTERMSIG(wait_status),
                           strsignal(WTERMSIG(wait_status)));
  }
  return absl::StrFormat("exited with status %d", WEXITSTATUS(wait_status));
}

}  // namespace expertd::cli
