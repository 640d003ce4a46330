#include "daemon/supervisor/rpc/fd_request.h"

#include <sys/socket.h>

#include <array>

#include "proto/fd_socket.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

absl::StatusOr<SharedFds> Grant(int socket, const absl::Status& admission, RedeemToken redeem) {
  std::array<char, kMaxFdPacket> token;
  if (!admission.ok()) {
    // Closing over an unread request would reset the connection before the answer is read. A plain
    // recv() lets none of its descriptors in.
    recv(socket, token.data(), token.size(), 0);
    return admission;
  }
  std::vector<Fd> sent;
  EXPERTD_ASSIGN_OR_RETURN(const size_t bytes, ReceiveWithFds(socket, token, sent));
  return redeem({token.data(), bytes}, sent)
      .value_or(absl::UnauthenticatedError("the fd token is unknown or has been used"));
}

}  // namespace

void AnswerFdRequest(int socket, const absl::Status& admission, RedeemToken redeem) {
  const absl::StatusOr<SharedFds> granted = Grant(socket, admission, redeem);
  const std::vector<int> fds = granted.ok() ? Numbers(*granted) : std::vector<int>();
  // A client that has gone needs no answer.
  SendWithFds(socket, EncodeFdReply(granted.status()), fds).IgnoreError();
}

}  // namespace expertd
