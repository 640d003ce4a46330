#include "daemon/peer/address.h"

#include <unistd.h>

#include <algorithm>
#include <climits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "daemon/common/log.h"

namespace expertd {

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrFormat("[%s]:%d", host, port)
                                      : absl::StrFormat("%s:%d", host, port);
}

absl::StatusOr<Address> ParseAddress(const char* what, const std::string& text, int least_port) {
  constexpr size_t kMaxHostBytes = 253;
  constexpr int kMaxPort = 65535;
  const size_t colon = text.rfind(':');
  Address address{text.substr(0, colon)};
  std::string& host = address.host;
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto allowed = [bracketed](unsigned char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  };
  if (colon != std::string::npos && absl::SimpleAtoi(text.substr(colon + 1), &address.port) &&
      address.port >= least_port && address.port <= kMaxPort && !host.empty() &&
      host.size() <= kMaxHostBytes && std::ranges::all_of(host, allowed)) {
    return address;
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %s, but must be HOST:PORT, with a port from %d to %d", what,
                      Quoted(text.substr(0, kMaxHostBytes)), least_port, kMaxPort));
}

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

}  // namespace expertd
