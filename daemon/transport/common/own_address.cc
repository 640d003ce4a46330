#include "daemon/transport/common/own_address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <array>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/fd.h"

namespace expertd {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

/// This address is reserved for documentation, so only a default route leads to it.
constexpr char kAnywhere[] = "203.0.113.1";

Addresses Resolve(const std::string& host, int flags = 0) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_DGRAM};
  addrinfo* first = nullptr;
  return {getaddrinfo(host.c_str(), "9", &hints, &first) == 0 ? first : nullptr, freeaddrinfo};
}

/// The address in numeric form, or empty if other nodes cannot use it.
std::string Usable(const sockaddr* address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (address->sa_family == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    if (ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET) return "";
    inet_ntop(AF_INET, &ip, text.data(), text.size());
  } else if (address->sa_family == AF_INET6) {
    const in6_addr& ip = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    if (IN6_IS_ADDR_LOOPBACK(&ip) || IN6_IS_ADDR_LINKLOCAL(&ip)) return "";
    inet_ntop(AF_INET6, &ip, text.data(), text.size());
  }
  return text.data();
}

std::string FirstUsable(const Addresses& addresses) {
  for (const addrinfo* one = addresses.get(); one != nullptr; one = one->ai_next) {
    if (std::string text = Usable(one->ai_addr); !text.empty()) return text;
  }
  return "";
}

/// Connecting a datagram socket asks the routing table, and sends nothing.
std::string SourceToward(const std::string& host) {
  const Addresses addresses = Resolve(host);
  for (const addrinfo* one = addresses.get(); one != nullptr; one = one->ai_next) {
    const Fd probe(socket(one->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* source = reinterpret_cast<sockaddr*>(&storage);
    socklen_t bytes = sizeof storage;
    if (connect(probe.get(), one->ai_addr, one->ai_addrlen) != 0 ||
        getsockname(probe.get(), source, &bytes) != 0) {
      continue;
    }
    if (std::string text = Usable(source); !text.empty()) return text;
  }
  return "";
}

/// The first usable address of a running interface. getifaddrs() lists IPv4 addresses first.
std::string FirstInterface() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return "";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING)
      continue;
    if (std::string text = Usable(one->ifa_addr); !text.empty()) return text;
  }
  return "";
}

/// Whether `host` is empty, localhost or numeric, and so is to be used as given.
bool IsExplicit(const std::string& host) {
  return host.empty() || absl::StrContains(host, "localhost") ||
         Resolve(host, AI_NUMERICHOST) != nullptr;
}

std::string WithoutPort(absl::string_view address) {
  const absl::string_view host = address.substr(0, address.rfind(':'));
  return std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
}

}  // namespace

bool NamesOnlyLoopback(const std::string& host) {
  if (IsExplicit(host)) return false;
  const Addresses addresses = Resolve(host);
  return addresses != nullptr && FirstUsable(addresses).empty();
}

std::string OwnAddress(const std::string& host, std::span<const std::string> others) {
  if (IsExplicit(host)) return host;
  const Addresses addresses = Resolve(host);
  if (addresses != nullptr && !Usable(addresses->ai_addr).empty()) return host;
  std::string found = FirstUsable(addresses);
  for (const std::string& other : others) {
    if (found.empty() && absl::StrContains(other, ':')) found = SourceToward(WithoutPort(other));
  }
  if (found.empty()) found = SourceToward(kAnywhere);
  if (found.empty()) found = FirstInterface();
  return found.empty() ? host : found;
}

}  // namespace expertd
