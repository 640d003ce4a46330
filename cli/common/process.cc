#include "cli/common/process.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/fd.h"

namespace expertd::cli {
namespace {

std::string Contents(const Fd& file) {
  std::string text(std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), 0), 0));
  return std::string(absl::StripTrailingAsciiWhitespace(text));
}

}  // namespace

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

std::string DaemonProgram() {
  std::error_code ignored;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("expertd");
  return access(beside.c_str(), X_OK) == 0 ? beside.string() : "expertd";
}

absl::StatusOr<std::string> RunProgram(const std::vector<std::string>& command) {
  std::vector<char*> arguments;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  std::vector<char*> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!absl::StartsWith(*entry, "EXPERTD_SOCKET=")) environment.push_back(*entry);
  }
  environment.push_back(nullptr);

  const Fd out(memfd_create("out", MFD_CLOEXEC));
  const Fd err(memfd_create("err", MFD_CLOEXEC));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, out.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, err.get(), STDERR_FILENO);
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot run " + command[0]);
  int wait_status = 0;
  waitpid(pid, &wait_status, 0);
  if (wait_status == 0) return Contents(out);
  const std::string complaint = Contents(err);
  return absl::InternalError(complaint.empty() ? command[0] + " " + DescribeExit(wait_status)
                                               : complaint);
}

std::string DescribeExit(int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    return absl::StrFormat("was ended by signal %d (%s)", WTERMSIG(wait_status),
                           strsignal(WTERMSIG(wait_status)));
  }
  return absl::StrFormat("exited with status %d", WEXITSTATUS(wait_status));
}

}  // namespace expertd::cli
