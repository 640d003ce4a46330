#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "daemon/supervisor/callers/listener.h"

namespace expertd {

/// Who is at the other end of one gRPC connection.
struct Connection {
  explicit Connection(const ucred& credentials) : peer(credentials) {}

  const ucred peer;
  /// Set before the connection's memberships are ended.
  std::atomic<bool> closed = false;
};

/// Finds the connection of a call. gRPC tells a handler only "fd:N", the descriptor that it was
/// given, and it cancels a connection's calls before it closes that. So an answer is right if the
/// call is not cancelled afterwards, even though descriptors are reused.
class Connections {
 public:
  /// Replaces the entry of any earlier connection with the same descriptor.
  void Add(int grpc_fd, const std::shared_ptr<Connection>& connection) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    by_name_["fd:" + std::to_string(grpc_fd)] = connection;
  }

  /// `name` is the call's peer(). Null if the connection has closed.
  std::shared_ptr<const Connection> Find(const std::string& name) const
      ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second.lock();
  }

 private:
  mutable absl::Mutex mutex_;
  std::map<std::string, std::weak_ptr<Connection>> by_name_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
