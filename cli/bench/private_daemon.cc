#include "cli/bench/private_daemon.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/status.h"
#include "cli/common/process.h"
#include "proto/unix_socket.h"

namespace expertd::cli {
namespace {

bool Listens(const std::string& path) {
  const auto address = UnixAddress(path);
  return address.ok() && TryConnect(*address) == 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<PrivateDaemon>> PrivateDaemon::Start(
    const std::vector<std::string>& flags, absl::Duration timeout) {
  // Not $TMPDIR, which job schedulers make longer than a socket's path may be.
  std::string directory = "/tmp/expertctl-XXXXXX";
  if (mkdtemp(directory.data()) == nullptr) {
    return absl::ErrnoToStatus(errno, "cannot create a directory in /tmp");
  }
  std::unique_ptr<PrivateDaemon> daemon(new PrivateDaemon(directory));
  EXPERTD_ASSIGN_OR_RETURN(daemon->pid_, Fork([&] { return daemon->Exec(flags); }));
  if (absl::Status status = daemon->AwaitSocket(timeout); !status.ok()) {
    return daemon->WithLog(status);
  }
  return daemon;
}

PrivateDaemon::~PrivateDaemon() {
  if (pid_ > 0) {
    kill(pid_, SIGTERM);
    waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

absl::Status PrivateDaemon::WithLog(const absl::Status& error) const {
  std::ifstream file(log());
  std::string text(std::istreambuf_iterator<char>(file), {});
  absl::StripAsciiWhitespace(&text);
  if (text.empty()) return error;
  return {error.code(), absl::StrCat(error.message(), "\nThe private daemon's log:\n", text)};
}

int PrivateDaemon::Exec(const std::vector<std::string>& flags) const {
  const Fd output(open(log().c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  dup2(output.get(), STDOUT_FILENO);
  dup2(output.get(), STDERR_FILENO);
  setenv("EXPERTD_SOCKET", socket().c_str(), /*overwrite=*/1);
  std::string program = DaemonProgram();
  std::vector<char*> arguments = {program.data()};
  for (const std::string& flag : flags) arguments.push_back(const_cast<char*>(flag.c_str()));
  arguments.push_back(nullptr);
  execvp(program.c_str(), arguments.data());
  std::perror("cannot run expertd from beside expertctl or from PATH");
  return EXIT_FAILURE;
}

absl::Status PrivateDaemon::AwaitSocket(absl::Duration timeout) {
  const absl::Time deadline = SteadyNow() + timeout;
  while (!Listens(socket())) {
    if (int wait_status = 0; waitpid(pid_, &wait_status, WNOHANG) == pid_) {
      pid_ = 0;
      const bool bad_flag = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == 2;
      return {bad_flag ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kInternal,
              "the private daemon " + DescribeExit(wait_status)};
    }
    if (SteadyNow() > deadline) {
      return absl::DeadlineExceededError("the private daemon did not listen within " +
                                         absl::FormatDuration(timeout));
    }
    absl::SleepFor(absl::Milliseconds(5));
  }
  return absl::OkStatus();
}

}  // namespace expertd::cli
