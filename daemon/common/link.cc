#include "daemon/common/link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "proto/unix_socket.h"

namespace expertd {
namespace {

using Length = uint32_t;

/// Well above the 4 MiB that gRPC lets into a request.
constexpr Length kMaxMessageBytes = 16 << 20;
/// poll() does not wake a sender whose own side is closed or replaced, so it rechecks this often.
constexpr absl::Duration kSendCheck = absl::Milliseconds(50);

}  // namespace

absl::Status Link::Send(const google::protobuf::MessageLite& message, std::span<const int> fds,
                        absl::Time deadline) {
  std::string frame(sizeof(Length), '\0');
  if (!message.AppendToString(&frame)) return absl::InternalError("a message cannot be encoded");
  const auto length = static_cast<Length>(frame.size() - sizeof(Length));
  std::memcpy(frame.data(), &length, sizeof length);

  for (uint64_t number = 0;;) {
    {
      const absl::MutexLock lock(&mutex_);
      if (number != 0 && number != begun_) return absl::OkStatus();
      EXPERTD_RETURN_IF_ERROR(Flush());
      if (number == 0 && unsent_.empty()) {
        EXPERTD_ASSIGN_OR_RETURN(const size_t sent, SendWhatFits(socket_.get(), frame, fds));
        if (sent == frame.size()) return absl::OkStatus();
        if (sent != 0) {
          frame_.swap(frame);
          unsent_ = std::string_view(frame_).substr(sent);
          number = ++begun_;
        }
      }
      if (number != 0 && unsent_.empty()) return absl::OkStatus();
    }
    const absl::Duration left = deadline - SteadyNow();
    if (left <= absl::ZeroDuration()) return absl::DeadlineExceededError("the link is full");
    pollfd room{.fd = socket_.get(), .events = POLLOUT};
    const timespec pause = absl::ToTimespec(std::min(left, kSendCheck));
    ppoll(&room, 1, &pause, nullptr);
  }
}

absl::Status Link::Flush() {
  if (unsent_.empty()) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const size_t sent, SendWhatFits(socket_.get(), unsent_));
  unsent_.remove_prefix(sent);
  if (unsent_.empty()) std::string().swap(frame_);
  return absl::OkStatus();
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
  const absl::MutexLock lock(&mutex_);
  // The new peer must not get the end of a message whose start it has not seen.
  unsent_ = {};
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
