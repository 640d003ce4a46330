#include "daemon/common/link.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <cstring>
#include <string>

#include "proto/unix_socket.h"

namespace expertd {
namespace {

using Length = uint32_t;

/// Well above the 4 MiB that gRPC lets into a request.
constexpr Length kMaxMessageBytes = 16 << 20;

}  // namespace

absl::Status Link::Send(const google::protobuf::MessageLite& message, std::span<const int> fds) {
  std::string frame(sizeof(Length), '\0');
  message.AppendToString(&frame);
  const auto length = static_cast<Length>(frame.size() - sizeof(Length));
  std::memcpy(frame.data(), &length, sizeof length);
  const absl::MutexLock lock(&send_mutex_);
  return SendWithFds(socket_.get(), frame, fds);
}

absl::StatusOr<std::vector<Fd>> Link::Receive(google::protobuf::MessageLite& message) {
  std::vector<Fd> fds;
  Length length = 0;
  EXPERTD_RETURN_IF_ERROR(Fill({reinterpret_cast<char*>(&length), sizeof length}, fds));
  if (length > kMaxMessageBytes)
    return absl::DataLossError("the link carries an oversized message");
  std::string body(length, '\0');
  EXPERTD_RETURN_IF_ERROR(Fill(body, fds));
  if (!message.ParseFromString(body)) return absl::DataLossError("the link carries a bad message");
  return fds;
}

bool Link::Replace(int socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0 || peer.uid != geteuid()) {
    return false;
  }
  const absl::MutexLock lock(&send_mutex_);
  return dup3(socket, socket_.get(), O_CLOEXEC) >= 0;
}

void Link::CloseSending() { shutdown(socket_.get(), SHUT_WR); }

void Link::CloseReceiving() { shutdown(socket_.get(), SHUT_RD); }

absl::Status Link::Fill(std::span<char> bytes, std::vector<Fd>& fds) {
  while (!bytes.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(const size_t received, ReceiveWithFds(socket_.get(), bytes, fds));
    if (received == 0) return absl::UnavailableError("the link has closed");
    bytes = bytes.subspan(received);
  }
  return absl::OkStatus();
}

}  // namespace expertd
