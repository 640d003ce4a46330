#include "proto/fd_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "base/clock.h"
#include "proto/trust.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

/// The daemon answers at once, so this only bounds the wait for one that is stopped.
constexpr timeval kPatience{.tv_sec = 30};

absl::StatusOr<Fd> ConnectTo(const std::string& path) {
  EXPERTD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(path));
  Fd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return absl::ErrnoToStatus(errno, "cannot create a socket");
  setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof kPatience);
  setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof kPatience);
  while (connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno != EINTR) return absl::ErrnoToStatus(errno, "cannot connect to " + path);
  }
  EXPERTD_RETURN_IF_ERROR(CheckDaemon(fd, path));
  return fd;
}

absl::StatusOr<std::vector<Fd>> Exchange(std::string_view socket, std::string_view token,
                                         std::span<const int> sent, const FdPatience& patience) {
  if (token.empty() || token.size() > kMaxFdPacket) {
    return absl::InvalidArgumentError("the fd socket needs a token from gRPC");
  }
  const std::string path = FdSocketPath(socket);
  EXPERTD_ASSIGN_OR_RETURN(const Fd connection, ConnectTo(path));
  EXPERTD_RETURN_IF_ERROR(SendWithFds(connection.get(), token, sent));
  pollfd answer{.fd = connection.get(), .events = POLLIN};
  const auto slice = static_cast<int>(absl::ToInt64Milliseconds(kCancelCheck));
  while (patience && poll(&answer, 1, slice) <= 0) EXPERTD_RETURN_IF_ERROR(patience());

  std::array<char, kMaxFdPacket> reply;
  std::vector<Fd> received;
  EXPERTD_ASSIGN_OR_RETURN(const size_t bytes, ReceiveWithFds(connection.get(), reply, received));
  if (bytes == 0) return absl::UnavailableError(path + " closed without an answer");
  EXPERTD_RETURN_IF_ERROR(absl::Status(static_cast<absl::StatusCode>(reply[0]),
                                       absl::string_view(reply.data() + 1, bytes - 1)));
  return received;
}

}  // namespace

absl::StatusOr<GroupFds> FetchGroupFds(std::string_view socket, std::string_view token,
                                       const FdPatience& patience) {
  EXPERTD_ASSIGN_OR_RETURN(std::vector<Fd> fds, Exchange(socket, token, {}, patience));
  if (fds.size() < 2) return absl::InternalError("the fd socket gave no window and board");
  Fd board = std::move(fds.back());
  fds.pop_back();
  return GroupFds{std::move(fds), std::move(board)};
}

absl::Status DepositFds(std::string_view socket, std::string_view token, std::span<const int> fds,
                        const FdPatience& patience) {
  return Exchange(socket, token, fds, patience).status();
}

std::string EncodeFdReply(const absl::Status& status) {
  return static_cast<char>(status.code()) +
         std::string(status.message().substr(0, kMaxFdPacket - 1));
}

}  // namespace expertd
