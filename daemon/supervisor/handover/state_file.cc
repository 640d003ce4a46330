#include "daemon/supervisor/handover/state_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "daemon/common/log.h"

namespace expertd {
namespace {

/// The text has a fixed length, so one write replaces the whole file.
std::string Serialize(const StateFile::State& state) {
  return absl::StrFormat("drained %d\npeer-port %5d\nmetrics-port %5d\n", state.drained,
                         state.peer_port, state.metrics_port);
}

/// Passes over lines that it does not understand, which a later release may have written.
StateFile::State Parse(absl::string_view text) {
  StateFile::State state;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<absl::string_view> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    int value = 0;
    if (words.size() != 2 || !absl::SimpleAtoi(words[1], &value) || value < 0 || value > 65535)
      continue;
    if (words[0] == "drained") state.drained = value != 0;
    if (words[0] == "peer-port") state.peer_port = value;
    if (words[0] == "metrics-port") state.metrics_port = value;
  }
  return state;
}

}  // namespace

absl::StatusOr<std::unique_ptr<StateFile>> StateFile::Open(const std::string& daemon_socket) {
  std::string path = daemon_socket + ".state";
  Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600));
  struct stat about {};
  if (!file.valid() || fstat(file.get(), &about) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create or open " + path);
  }
  if (!S_ISREG(about.st_mode) || about.st_uid != geteuid() || about.st_nlink != 1) {
    return absl::PermissionDeniedError(path + " is not a plain file of this user; remove it");
  }
  std::array<char, 1024> text;
  const ssize_t bytes = read(file.get(), text.data(), text.size());
  const State state = bytes > 0 ? Parse({text.data(), static_cast<size_t>(bytes)}) : State();
  return std::unique_ptr<StateFile>(new StateFile(std::move(path), std::move(file), state));
}

StateFile::~StateFile() {
  if (file_.valid() && lseek(file_.get(), 0, SEEK_END) == 0) unlink(path_.c_str());
}

StateFile::State StateFile::state() const {
  const absl::MutexLock lock(&mutex_);
  return state_;
}

void StateFile::Update(absl::FunctionRef<void(State&)> change) {
  const absl::MutexLock lock(&mutex_);
  change(state_);
  const std::string text = Serialize(state_);
  if (!file_.valid() || pwrite(file_.get(), text.data(), text.size(), 0) == std::ssize(text))
    return;
  const absl::Status status = absl::ErrnoToStatus(errno, "cannot write " + path_);
  Log(LogLevel::kError,
      absl::StrFormat("%s; a new supervisor will not know of a drain", status.message()));
}

void StateFile::Remove() {
  const absl::MutexLock lock(&mutex_);
  if (file_.valid()) unlink(path_.c_str());
  file_ = Fd();
}

}  // namespace expertd
