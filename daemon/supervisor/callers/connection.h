#pragma once

#include <sys/socket.h>

#include <atomic>

namespace expertd {

/// Who is at the other end of one gRPC connection, as the kernel has said when it was accepted.
struct Connection {
  explicit Connection(const ucred& credentials) : peer(credentials) {}

  const ucred peer;
  /// Set before the connection's memberships are ended.
  std::atomic<bool> closed = false;
};

}  // namespace expertd
