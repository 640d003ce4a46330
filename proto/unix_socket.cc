#include "proto/unix_socket.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_format.h"

namespace expertd {
namespace {

constexpr std::string_view kFdSuffix = ".fd";
constexpr size_t kMaxPath = sizeof(sockaddr_un::sun_path) - 1;
/// Linux's SCM_MAX_FD.
constexpr size_t kMaxFds = 253;

struct alignas(cmsghdr) ControlBuffer {
  char bytes[CMSG_SPACE(kMaxFds * sizeof(int))];
};

absl::Status CheckLength(const std::string& path, size_t limit) {
  if (path.size() <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the socket path %s is too long: it has %d bytes, and the limit is %d", path,
                      path.size(), limit));
}

absl::StatusOr<size_t> SendOnce(int socket, std::string_view data, std::span<const int> fds,
                                int flags) {
  if (fds.size() > kMaxFds) return absl::InternalError("too many descriptors for one message");
  ControlBuffer control;
  iovec piece{const_cast<char*>(data.data()), data.size()};
  msghdr message{.msg_iov = &piece, .msg_iovlen = 1};
  if (!fds.empty()) {
    control = {};
    message.msg_control = control.bytes;
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  ssize_t sent = 0;
  do {
    sent = sendmsg(socket, &message, MSG_NOSIGNAL | flags);
  } while (sent < 0 && errno == EINTR);
  if (sent >= 0) return static_cast<size_t>(sent);
  if (errno == EAGAIN && (flags & MSG_DONTWAIT) != 0) return size_t{0};
  return absl::ErrnoToStatus(errno, "cannot send on a Unix socket");
}

}  // namespace

absl::StatusOr<std::string> SocketPath(std::string_view given) {
  std::string path(given);
  if (path.empty()) {
    const char* variable = std::getenv("EXPERTD_SOCKET");
    path = variable != nullptr && *variable != '\0' ? variable : kDefaultSocket;
  }
  EXPERTD_RETURN_IF_ERROR(CheckLength(path, kMaxPath - kFdSuffix.size()));
  return path;
}

std::string FdSocketPath(std::string_view socket) { return std::string(socket).append(kFdSuffix); }

absl::StatusOr<sockaddr_un> UnixAddress(const std::string& path) {
  EXPERTD_RETURN_IF_ERROR(CheckLength(path, kMaxPath));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, path.size());
  return address;
}

int TryConnect(const sockaddr_un& address, int type) {
  const Fd fd(socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  return fd.valid() && connect(fd.get(), generic, sizeof address) == 0 ? 0 : errno;
}

bool MayYetListen(int error) { return error == ENOENT || error == ECONNREFUSED || error == EAGAIN; }

absl::Status SendWithFds(int socket, std::string_view data, std::span<const int> fds) {
  while (!data.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(const size_t sent, SendOnce(socket, data, fds, 0));
    data.remove_prefix(sent);
    fds = {};
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> SendWhatFits(int socket, std::string_view data, std::span<const int> fds) {
  return SendOnce(socket, data, fds, MSG_DONTWAIT);
}

absl::StatusOr<size_t> ReceiveWithFds(int socket, std::span<char> data, std::vector<Fd>& fds) {
  ControlBuffer control;
  iovec piece{data.data(), data.size()};
  msghdr message{.msg_iov = &piece,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes,
                 .msg_controllen = sizeof control.bytes};
  ssize_t received = 0;
  do {
    received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  } while (received < 0 && errno == EINTR);
  if (received < 0) return absl::ErrnoToStatus(errno, "cannot receive on a Unix socket");

  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      fds.emplace_back(fd);
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return absl::ResourceExhaustedError("cannot receive descriptors: too many open files");
  }
  return static_cast<size_t>(received);
}

}  // namespace expertd
