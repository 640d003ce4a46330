#include "daemon/supervisor/engines/adoption_sockets.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "daemon/common/secret.h"
#include "proto/unix_socket.h"

namespace expertd {

absl::StatusOr<std::unique_ptr<AdoptionSockets>> AdoptionSockets::Open(
    const std::string& daemon_socket) {
  std::string path = daemon_socket + ".engines";
  mkdir(path.c_str(), 0700);
  Fd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat file {};
  if (fstat(folder.get(), &file) != 0) {
    return absl::PermissionDeniedError("cannot create or open the folder " + path);
  }
  if (file.st_uid != geteuid() || fchmod(folder.get(), 0700) != 0) {
    return absl::PermissionDeniedError(path + " belongs to another user; remove it");
  }
  flock(folder.get(), LOCK_SH);
  return std::unique_ptr<AdoptionSockets>(new AdoptionSockets(std::move(path), std::move(folder)));
}

AdoptionSockets::~AdoptionSockets() {
  if (flock(folder_.get(), LOCK_EX | LOCK_NB) == 0) rmdir(path_.c_str());
}

absl::StatusOr<AdoptionSockets::AdoptionSocket> AdoptionSockets::Create() const {
  EXPERTD_ASSIGN_OR_RETURN(std::string name, NewSecret());
  EXPERTD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(PathOf(name)));
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a socket in " + path_);
  }
  return AdoptionSocket{std::move(name), std::move(fd)};
}

std::vector<AdoptionSockets::AdoptionSocket> AdoptionSockets::ConnectAll() const {
  std::vector<AdoptionSocket> adoption_sockets;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(PathOf(""), ignored)) {
    const absl::StatusOr<sockaddr_un> address = UnixAddress(entry.path());
    AdoptionSocket adoption_socket{entry.path().filename(),
                                   Fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0))};
    if (address.ok() &&
        connect(adoption_socket.socket.get(), reinterpret_cast<const sockaddr*>(&*address),
                sizeof *address) == 0) {
      adoption_sockets.push_back(std::move(adoption_socket));
    } else {
      Remove(adoption_socket.name);
    }
  }
  return adoption_sockets;
}

void AdoptionSockets::Remove(const std::string& name) const {
  unlinkat(folder_.get(), name.c_str(), 0);
}

std::string AdoptionSockets::PathOf(const std::string& name) const {
  return absl::StrCat("/proc/self/fd/", folder_.get(), "/", name);
}

}  // namespace expertd
