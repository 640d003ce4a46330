#include "daemon/common/tcp_port.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "daemon/common/descriptor_share.h"

namespace expertd {
namespace {

/// How long an untrusted connection may stay open.
constexpr absl::Duration kPatience = absl::Seconds(30);
constexpr absl::Duration kPause = absl::Milliseconds(50);

void SetOption(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// The port has the same place in the addresses of both families.
in_port_t& PortOf(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

/// The numeric host. An IPv4-mapped IPv6 address is given in its IPv4 form.
std::string HostOf(const sockaddr* address, socklen_t bytes) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, bytes, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  const absl::string_view host = absl::StripPrefix(text.data(), "::ffff:");
  return std::string(host.substr(0, host.find('%')));
}

/// Skips addresses that this machine lacks, and fails if none is left. A `port` of 0 is filled in.
absl::StatusOr<std::vector<Fd>> Listen(addrinfo* addresses, int& port) {
  std::vector<Fd> listeners;
  std::set<std::string> seen;
  for (addrinfo* one = addresses; one != nullptr; one = one->ai_next) {
    if (!seen.insert(HostOf(one->ai_addr, one->ai_addrlen)).second) continue;
    Fd fd(socket(one->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd.valid()) {
      SetOption(fd, SOL_SOCKET, SO_REUSEADDR, 1);
      if (one->ai_family == AF_INET6) SetOption(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    }
    PortOf(one->ai_addr) = htons(port);
    if (fd.valid() && bind(fd.get(), one->ai_addr, one->ai_addrlen) == 0 &&
        listen(fd.get(), SOMAXCONN) == 0 &&
        getsockname(fd.get(), one->ai_addr, &one->ai_addrlen) == 0) {
      port = ntohs(PortOf(one->ai_addr));
      listeners.push_back(std::move(fd));
    } else if (errno == EADDRINUSE) {
      return absl::UnavailableError("the port is taken");
    } else if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) {
      return absl::ErrnoToStatus(errno, "the port cannot be opened");
    }
  }
  if (listeners.empty()) return absl::UnavailableError("the address is not this machine's");
  return listeners;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TcpPort>> TcpPort::Bind(const std::string& host, int port,
                                                       int preferred_port) {
  if (port == 0 && preferred_port != 0) {
    if (auto again = Bind(host, preferred_port); again.ok()) return again;
  }
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    return absl::UnavailableError(absl::StrCat("the host has no address: ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(first, freeaddrinfo);
  EXPERTD_ASSIGN_OR_RETURN(std::vector<Fd> listeners, Listen(first, port));
  Fd stop(eventfd(0, EFD_CLOEXEC));
  if (!stop.valid()) return absl::ErrnoToStatus(errno, "cannot create an eventfd");
  return std::unique_ptr<TcpPort>(new TcpPort(std::move(listeners), port, std::move(stop)));
}

TcpPort::~TcpPort() { StopServing(); }

void TcpPort::Serve(Visit visit, size_t max_strangers) {
  visit_ = std::move(visit);
  max_strangers_ = max_strangers;
  thread_ = std::thread([this] {
    while (Turn()) {
    }
  });
}

void TcpPort::StopServing() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void TcpPort::Trust(const std::string& host, int port) {
  const absl::MutexLock lock(&mutex_);
  const auto client = std::ranges::find_if(
      clients_, [&](const Client& one) { return one.port == port && one.host == host; });
  if (client == clients_.end()) return;
  client->standing = Standing::kTrusted;
  client->since = SteadyNow();
  clients_.splice(clients_.end(), clients_, client);
}

bool TcpPort::Turn() {
  absl::Time wake = Trim();
  const absl::Time now = SteadyNow();
  const bool paused = now < paused_until_;
  if (paused) wake = std::min(wake, paused_until_);

  std::vector<Clients::iterator> clients;
  std::vector<pollfd> fds;
  {
    const absl::MutexLock lock(&mutex_);
    for (auto client = clients_.begin(); client != clients_.end(); ++client) {
      clients.push_back(client);
      fds.push_back({.fd = client->socket.get(), .events = client->events});
    }
  }
  for (const Fd& listener : listeners_) {
    fds.push_back({.fd = paused ? -1 : listener.get(), .events = POLLIN});
  }
  fds.push_back({.fd = stop_.get(), .events = POLLIN});
  const timespec limit =
      absl::ToTimespec(std::clamp(wake - now, absl::ZeroDuration(), absl::Hours(1)));
  if (ppoll(fds.data(), fds.size(), &limit, nullptr) < 0) {
    const timespec pause = absl::ToTimespec(kPause);
    return ppoll(&fds.back(), 1, &pause, nullptr) != 1;
  }
  for (size_t i = 0; i + 1 < fds.size(); ++i) {
    if (fds[i].revents != 0) i < clients.size() ? Advance(clients[i]) : Accept(fds[i].fd);
  }
  return fds.back().revents == 0;
}

void TcpPort::Advance(Clients::iterator client) {
  if (!client->visit) client->visit = visit_;
  client->events = client->visit(client->socket.get());
  const absl::MutexLock lock(&mutex_);
  client->standing = std::max(client->standing, Standing::kStranger);
  if (client->events == 0) Close(client);
}

void TcpPort::Accept(int listener) {
  // Accept few enough that each connection is polled before newer ones can evict it.
  for (size_t left = std::min(Room(Standing::kSilent), Room(Standing::kStranger)) / 2; left > 0;
       --left) {
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t bytes = sizeof storage;
    Fd socket(accept4(listener, address, &bytes, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.valid()) {
      if (errno == EAGAIN || errno == ECONNABORTED) return;
      const absl::Status status = absl::ErrnoToStatus(errno, "connections must wait");
      refusals_.Log(LogLevel::kError, absl::StrCat("at the port ", port_, ", ", status.message()));
      paused_until_ = SteadyNow() + kPause;
      return;
    }
    SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    // A trusted connection would otherwise outlast a host that has lost its power.
    SetOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
    const absl::MutexLock lock(&mutex_);
    clients_.push_back({.socket = std::move(socket),
                        .host = HostOf(address, bytes),
                        .port = ntohs(PortOf(address)),
                        .events = POLLIN,
                        .since = SteadyNow()});
  }
}

absl::Time TcpPort::Trim() {
  std::array room = {Room(Standing::kSilent), Room(Standing::kStranger), Room(Standing::kTrusted)};
  const absl::Time now = SteadyNow();
  absl::Time next = absl::InfiniteFuture();
  const absl::MutexLock lock(&mutex_);
  // Newest first, so that the oldest connections are the ones closed.
  for (auto after = clients_.end(); after != clients_.begin();) {
    const auto client = std::prev(after);
    size_t& left = room[static_cast<size_t>(client->standing)];
    const absl::Time due =
        client->standing == Standing::kTrusted ? absl::InfiniteFuture() : client->since + kPatience;
    if (left != 0 && due > now) {
      --left;
      next = std::min(next, due);
      after = client;
      continue;
    }
    if (left == 0) {
      refusals_.Log(LogLevel::kWarning,
                    absl::StrCat("the port ", port_, " has too many connections; closed one from ",
                                 client->host));
    }
    Close(client);
  }
  return next;
}

void TcpPort::Close(Clients::iterator client) {
  // A visit may have given a duplicate descriptor away, so close() alone would not disconnect.
  shutdown(client->socket.get(), SHUT_RDWR);
  clients_.erase(client);
}

size_t TcpPort::Room(Standing standing) const {
  switch (standing) {
    case Standing::kSilent: return DescriptorShare(16, 1024);
    case Standing::kStranger: return DescriptorShare(32, max_strangers_);
    case Standing::kTrusted: break;
  }
  return DescriptorShare(8, 8192);
}

}  // namespace expertd
