#include "daemon/supervisor/callers/listener.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/common/log.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

constexpr char kAdvice[] = "; choose another path with --socket or EXPERTD_SOCKET";

absl::Status PathError(int error, absl::string_view action, const std::string& path) {
  const absl::Status status = absl::ErrnoToStatus(error, absl::StrCat(action, " ", path));
  return {status.code(), absl::StrCat(status.message(), kAdvice)};
}

absl::Status NoSocket(const std::string& path) {
  return absl::AlreadyExistsError(absl::StrCat(path, " exists and is not a socket", kAdvice));
}

std::string FolderOf(const std::string& path) {
  const std::filesystem::path parent = std::filesystem::path(path).parent_path();
  return parent.empty() ? "." : parent.string();
}

/// Keeps two daemons that start together from each taking the other's new socket for a stale one.
/// Anyone can lock a folder, so this goes on without the lock if that takes long.
Fd LockFolder(const std::string& folder) {
  Fd lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const absl::Time deadline = SteadyNow() + absl::Seconds(2);
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
         SteadyNow() < deadline) {
    absl::SleepFor(absl::Milliseconds(5));
  }
  return lock;
}

absl::Status RemoveStale(const std::string& path, const sockaddr_un& address, int type) {
  struct stat file {};
  if (lstat(path.c_str(), &file) != 0) return absl::OkStatus();
  if (!S_ISSOCK(file.st_mode)) return NoSocket(path);
  const int error = TryConnect(address, type);
  if (error == 0 || error == EAGAIN) {
    return absl::AlreadyExistsError(absl::StrCat("a daemon is already running at ", path, kAdvice));
  }
  if (error != ECONNREFUSED) return PathError(error, "cannot tell who listens at", path);
  if (unlink(path.c_str()) != 0) return PathError(errno, "cannot remove the stale socket", path);
  return absl::OkStatus();
}

Fd OpenSpare() { return Fd(open("/dev/null", O_RDONLY | O_CLOEXEC)); }

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(const std::string& path, int type) {
  EXPERTD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(path));
  const std::string folder = FolderOf(path);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return PathError(error.value(), "cannot create the folder", folder);

  const Fd lock = LockFolder(folder);
  EXPERTD_RETURN_IF_ERROR(RemoveStale(path, address, type));
  Fd fd(socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return PathError(errno, "cannot create the socket", path);
  }
  std::unique_ptr<Listener> listener(new Listener(path, std::move(fd)));
  if (chmod(path.c_str(), 0666) != 0 || listen(listener->fd(), SOMAXCONN) != 0) {
    return PathError(errno, "cannot listen at", path);
  }
  return listener;
}

absl::Status Listener::CheckReplaceable(const std::string& path) {
  if (struct stat file{}; lstat(path.c_str(), &file) == 0 && !S_ISSOCK(file.st_mode)) {
    return NoSocket(path);
  }
  if (access(FolderOf(path).c_str(), W_OK | X_OK) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot create the socket " + path);
}

Listener::Listener(std::string path, Fd socket)
    : path_(std::move(path)), socket_(std::move(socket)), spare_(OpenSpare()) {}

Listener::~Listener() { unlink(path_.c_str()); }

std::optional<Accepted> Listener::Accept() {
  Accepted accepted{Fd(accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC))};
  if (!accepted.socket.valid()) {
    if (errno == EMFILE || errno == ENFILE) {
      refusals_.Log(LogLevel::kError, "turned a connection away: too many open files");
      spare_ = Fd();
      close(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC));
      spare_ = OpenSpare();
      // Another thread has taken the descriptor, so the connection may still keep the socket ready.
      if (!spare_.valid()) absl::SleepFor(absl::Milliseconds(5));
    }
    return std::nullopt;
  }
  if (!spare_.valid()) spare_ = OpenSpare();
  socklen_t bytes = sizeof accepted.peer;
  if (getsockopt(accepted.socket.get(), SOL_SOCKET, SO_PEERCRED, &accepted.peer, &bytes) != 0) {
    return std::nullopt;
  }
  return accepted;
}

}  // namespace expertd
