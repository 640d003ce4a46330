#include "daemon/supervisor/rpc/fd_front.h"

#include <sys/epoll.h>

#include "daemon/common/descriptor_share.h"
#include "daemon/supervisor/rpc/admission.h"
#include "daemon/supervisor/rpc/fd_request.h"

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
  const size_t most = DescriptorShare(&clients == &admitted_ ? 4 : 32, kMaxWaitingClients);
  while (clients.size() >= most) Drop(clients, clients.begin());
  const auto client = clients.insert(clients.end(), std::move(accepted));
  const absl::Status watched = loop_.Watch(client->socket.get(), EPOLLIN, [this, &clients, client] {
    Answer(*client);
    Drop(clients, client);
  });
  if (!watched.ok()) clients.erase(client);
}

void FdFront::Answer(const Accepted& client) {
  const uid_t uid = client.peer.uid;
  AnswerFdRequest(client.socket.get(), Admits(settings_, uid) ? absl::OkStatus() : NotAdmitted(uid),
                  [this](std::string_view token, std::vector<Fd>& sent) {
                    std::optional<absl::StatusOr<SharedFds>> result;
                    for (const std::shared_ptr<Member>& member : registry_.Members()) {
                      if (!result) result = member->fd_tokens().Redeem(token, sent);
                    }
                    return result;
                  });
}

void FdFront::Drop(Clients& clients, Clients::iterator client) {
  loop_.Forget(client->socket.get());
  clients.erase(client);
}

}  // namespace expertd
