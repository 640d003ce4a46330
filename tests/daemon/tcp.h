// Plain connections to a port of this machine.
#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "base/fd.h"

namespace expertd::test {

/// Takes the port of HOST:PORT.
inline sockaddr_in Loopback(const std::string& address) {
  return {.sin_family = AF_INET,
          .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
          .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

/// Connects and sends `bytes`. The result is not valid if nobody listens.
inline Fd Dial(const std::string& address, const std::string& bytes = "") {
  Fd fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in to = Loopback(address);
  if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) != 0) return {};
  send(fd.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return fd;
}

/// All that comes until the other side closes, or has been silent for 20 s.
inline std::string Hear(const Fd& connection) {
  std::string all;
  std::array<char, 4096> piece;
  for (pollfd ready{.fd = connection.get(), .events = POLLIN}; poll(&ready, 1, 20'000) == 1;) {
    const ssize_t bytes = read(connection.get(), piece.data(), piece.size());
    if (bytes <= 0) break;
    all.append(piece.data(), bytes);
  }
  return all;
}

inline std::string Scrape(const std::string& address) {
  return Hear(Dial(address, "GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n"));
}

}  // namespace expertd::test
