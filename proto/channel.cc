#include "proto/channel.h"

#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <poll.h>

#include <cerrno>

#include "proto/trust.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

bool IsOpen(const Fd& connection) {
  pollfd end{.fd = connection.get(), .events = POLLRDHUP};
  return connection.valid() && poll(&end, 1, 0) != 1;
}

absl::StatusOr<Fd> ConnectWithoutWaiting(const std::string& path) {
  EXPERTD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(path));
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (fd.valid() && connect(fd.get(), generic, sizeof address) == 0) return fd;
  const int error = errno;
  const absl::Status status = absl::ErrnoToStatus(error, "cannot connect to " + path);
  return MayYetListen(error) ? absl::UnavailableError(status.message()) : status;
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> DaemonChannel::Get() {
  const absl::MutexLock lock(&mutex_);
  if (IsOpen(connection_)) return channel_;
  EXPERTD_ASSIGN_OR_RETURN(Fd connection, ConnectWithoutWaiting(socket_));
  EXPERTD_RETURN_IF_ERROR(CheckDaemon(connection, socket_));
  const int copy = fcntl(connection.get(), F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return absl::ErrnoToStatus(errno, "cannot connect to " + socket_);
  grpc::ChannelArguments arguments;
  // It does not help on a Unix socket, and costs time in every call.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  channel_ = grpc::CreateCustomInsecureChannelFromFd("localhost", copy, arguments);
  connection_ = std::move(connection);
  return channel_;
}

bool DaemonChannel::connected() const {
  const absl::MutexLock lock(&mutex_);
  return IsOpen(connection_);
}

void DaemonChannel::HangUp() {
  const absl::MutexLock lock(&mutex_);
  if (connection_.valid()) shutdown(connection_.get(), SHUT_RDWR);
}

}  // namespace expertd
