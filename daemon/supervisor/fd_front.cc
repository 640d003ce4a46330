#include "daemon/supervisor/fd_front.h"

#include <sys/epoll.h>

#include <array>

#include "daemon/supervisor/admission.h"
#include "proto/fd_socket.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

constexpr size_t kMaxWaitingClients = 256;

}  // namespace

FdFront::~FdFront() {
  for (Clients* clients : {&admitted_, &denied_}) {
    while (!clients->empty()) Drop(*clients, clients->begin());
  }
}

void FdFront::Adopt(Accepted accepted) {
  Clients& clients = Admits(settings_, accepted.peer.uid) ? admitted_ : denied_;
  if (clients.size() == kMaxWaitingClients) Drop(clients, clients.begin());
  const auto client = clients.insert(clients.end(), std::move(accepted));
  const absl::Status watched = loop_.Watch(client->socket.get(), EPOLLIN, [this, &clients, client] {
    Answer(*client);
    Drop(clients, client);
  });
  if (!watched.ok()) clients.erase(client);
}

void FdFront::Answer(const Accepted& client) {
  const absl::StatusOr<SharedFds> granted = Redeem(client);
  const std::vector<int> fds = granted.ok() ? Numbers(*granted) : std::vector<int>();
  // A client that has gone needs no answer.
  SendWithFds(client.socket.get(), EncodeFdReply(granted.status()), fds).IgnoreError();
}

absl::StatusOr<SharedFds> FdFront::Redeem(const Accepted& client) {
  std::array<char, kMaxFdPacket> token;
  if (!Admits(settings_, client.peer.uid)) {
    // Closing over an unread request would reset the connection before the answer is read. A plain
    // recv() lets none of its descriptors in.
    recv(client.socket.get(), token.data(), token.size(), 0);
    return NotAdmitted(client.peer.uid);
  }
  std::vector<Fd> sent;
  EXPERTD_ASSIGN_OR_RETURN(const size_t bytes, ReceiveWithFds(client.socket.get(), token, sent));
  for (const std::shared_ptr<Member>& member : registry_.Members()) {
    if (auto result = member->fd_tokens().Redeem({token.data(), bytes}, sent)) {
      return *std::move(result);
    }
  }
  return absl::UnauthenticatedError("the fd token is unknown or has been used");
}

void FdFront::Drop(Clients& clients, Clients::iterator client) {
  loop_.Forget(client->socket.get());
  clients.erase(client);
}

}  // namespace expertd
