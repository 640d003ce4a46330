#include "tests/support/daemon.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/fd.h"
#include "tests/support/eventually.h"
#include "tests/support/process.h"

namespace expertd::test {
namespace {

constexpr absl::Duration kPatience = absl::Minutes(1);

bool Accepts(const std::string& path) {
  const Fd fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

Fd OpenLog(const std::string& path) {
  return Fd(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
}

}  // namespace

std::string ProgramPath(std::string_view name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const std::vector<std::string>& flags,
                                                      const std::vector<std::string>& prefix,
                                                      bool piped_log) {
  // Not $TMPDIR, which can be too long for a socket's address.
  std::string folder = "/tmp/expertd-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return absl::ErrnoToStatus(errno, "mkdtemp");
  std::unique_ptr<Daemon> daemon(new Daemon(folder, prefix));
  if (piped_log) daemon->log_pipe_ = std::make_unique<LogPipe>(OpenLog(daemon->log_));
  EXPERTD_RETURN_IF_ERROR(daemon->Restart(flags));
  return daemon;
}

Daemon::Daemon(const std::string& folder, std::vector<std::string> prefix)
    : folder_(folder),
      socket_(folder + "/expertd.sock"),
      log_(folder + "/log"),
      prefix_(std::move(prefix)) {}

Daemon::~Daemon() {
  Stop().IgnoreError();
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string Daemon::Log() const {
  std::ifstream file(log_);
  return {std::istreambuf_iterator<char>(file), {}};
}

bool Daemon::Logs(std::string_view words) const {
  return Eventually([&] { return Log().find(words) != std::string::npos; });
}

absl::StatusOr<std::string> Daemon::AwaitPeerAddress() {
  constexpr std::string_view kWords = "peer service is at ";
  EXPERTD_RETURN_IF_ERROR(AwaitStart([&] { return Log().find(kWords) != std::string::npos; }));
  const std::string log = Log();
  const size_t start = log.rfind(kWords) + kWords.size();
  return log.substr(start, log.find_first_of("\n\" ", start) - start);
}

void Daemon::Kill() {
  if (pid_ < 0) return;
  kill(pid_, SIGKILL);
  Reap(std::exchange(pid_, -1), kPatience);
}

absl::Status Daemon::Restart(const std::vector<std::string>& flags) {
  EXPERTD_RETURN_IF_ERROR(Spawn(flags));
  return AwaitStart([this] { return Accepts(socket_); });
}

absl::Status Daemon::Stop() {
  if (pid_ < 0) return absl::OkStatus();
  const pid_t pid = std::exchange(pid_, -1);
  kill(pid, SIGTERM);
  absl::Status end = Reap(pid, kPatience).value_or(absl::AbortedError("still runs"));
  if (end.ok()) return end;
  return absl::InternalError(
      absl::StrCat("after SIGTERM, expertd (pid ", pid, ") ", end.message(), "\n", Log()));
}

absl::Status Daemon::Spawn(const std::vector<std::string>& flags) {
  std::vector<std::string> words = prefix_;
  words.insert(words.end(), {ProgramPath("expertd"), "--socket", socket_});
  if (std::ranges::count(flags, "--drain-grace") == 0)
    words.insert(words.end(), {"--drain-grace", "0"});
  words.insert(words.end(), flags.begin(), flags.end());
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  const Fd log = log_pipe_ == nullptr ? OpenLog(log_)
                                      : Fd(fcntl(log_pipe_->writing_end(), F_DUPFD_CLOEXEC, 0));
  if (!log.valid()) return absl::ErrnoToStatus(errno, log_);

  pid_ = fork();
  if (pid_ < 0) return absl::ErrnoToStatus(errno, "fork");
  if (pid_ > 0) return absl::OkStatus();
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  dup2(log.get(), STDOUT_FILENO);
  dup2(log.get(), STDERR_FILENO);
  execvp(argv[0], argv.data());
  _exit(127);
}

absl::Status Daemon::AwaitStart(const std::function<bool()>& started) {
  const absl::Time deadline = absl::Now() + kPatience;
  while (!started()) {
    if (const std::optional<absl::Status> end = Reap(pid_, absl::Milliseconds(2))) {
      pid_ = -1;
      return absl::UnavailableError(
          absl::StrCat(ProgramPath("expertd"), " did not start: ", end->message(), "\n", Log()));
    }
    if (absl::Now() > deadline) {
      return absl::DeadlineExceededError(absl::StrCat("expertd does not listen\n", Log()));
    }
  }
  return absl::OkStatus();
}

}  // namespace expertd::test
