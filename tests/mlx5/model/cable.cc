#include "tests/mlx5/model/cable.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstdio>
#include <tuple>

namespace expertd::test::mlx5 {
namespace {

struct Name {
  Name(Endpoint endpoint, int rail) {
    std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "expertd-mlx5-model/%d/%u/%u",
                  rail, endpoint.nic, endpoint.pair);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
};

}  // namespace

std::optional<Cable> Cable::Open(Endpoint own, int rail) {
  Fd fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (bind(fd.get(), Name(own, rail).get(), sizeof(sockaddr_un)) != 0) return std::nullopt;
  return Cable(std::move(fd), rail);
}

// Like a NIC, it learns that nobody is there only when it sends.
void Cable::Connect(Endpoint remote) {
  std::ignore = connect(fd(), Name(remote, rail_).get(), sizeof(sockaddr_un));
}

void Cable::SendTo(Endpoint remote, std::span<const std::byte> packet) {
  sendto(fd(), packet.data(), packet.size(), MSG_NOSIGNAL, Name(remote, rail_).get(),
         sizeof(sockaddr_un));
}

void Cable::Send(Packet packet) {
  unsent_.push_back(std::move(packet));
  Drain();
}

bool Cable::Drain() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    if (cut_ || send(fd(), unsent_.front().data(), unsent_.front().size(), MSG_NOSIGNAL) >= 0) {
      continue;
    }
    if (errno == EAGAIN || errno == ENOBUFS) return false;
    cut_ = true;
  }
  return true;
}

std::span<const std::byte> Cable::Receive(std::span<std::byte> buffer) {
  const ssize_t bytes = recv(fd(), buffer.data(), buffer.size(), 0);
  return buffer.first(bytes > 0 ? bytes : 0);
}

}  // namespace expertd::test::mlx5
