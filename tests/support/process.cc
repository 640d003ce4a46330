#include "tests/support/process.h"

#include <sys/wait.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace expertd::test {

std::optional<absl::Status> Reap(pid_t child, absl::Duration patience) {
  const absl::Time deadline = absl::Now() + patience;
  int status = 0;
  for (pid_t ended = 0; (ended = waitpid(child, &status, WNOHANG)) != child;) {
    if (ended < 0) return absl::ErrnoToStatus(errno, "waitpid");
    if (absl::Now() >= deadline) return std::nullopt;
    absl::SleepFor(absl::Milliseconds(2));
  }
  if (WIFSIGNALED(status)) {
    return absl::AbortedError(absl::StrCat("ended by SIG", sigabbrev_np(WTERMSIG(status))));
  }
  if (WEXITSTATUS(status) == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("exited with status ", WEXITSTATUS(status)));
}

}  // namespace expertd::test
