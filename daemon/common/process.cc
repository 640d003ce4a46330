#include "daemon/common/process.h"

#include <poll.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "absl/strings/str_format.h"

namespace expertd {

Fd OpenProcess(pid_t pid) { return Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }

void KillProcess(const Fd& process) {
  syscall(SYS_pidfd_send_signal, process.get(), SIGKILL, nullptr, 0);
}

bool HasEnded(const Fd& process) {
  pollfd end{.fd = process.get(), .events = POLLIN};
  return !process.valid() || poll(&end, 1, 0) == 1;
}

bool IsStopped(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(absl::StrFormat("/proc/%d/stat", pid)), line);
  const size_t name_end = line.rfind(") ");
  return name_end != std::string::npos && (line[name_end + 2] == 'T' || line[name_end + 2] == 't');
}

std::string DescribeExit(int status) {
  return WIFSIGNALED(status) ? absl::StrFormat("was killed by signal %d", WTERMSIG(status))
                             : absl::StrFormat("exited with status %d", WEXITSTATUS(status));
}

}  // namespace expertd
