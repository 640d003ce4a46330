#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// A connection to the daemon at a socket, fit to carry a membership: nothing else shares it, and
/// it never closes for idleness. gRPC gets only sockets whose peer has passed CheckDaemon(), and
/// so cannot reconnect to another by itself. It is thread-safe.
class DaemonChannel {
 public:
  explicit DaemonChannel(std::string socket) : socket_(std::move(socket)) {}

  /// Connects, unless the last connection is still open. It does not wait: the error is UNAVAILABLE
  /// if no daemon listens yet, and PERMISSION_DENIED if the one that does is refused.
  absl::StatusOr<std::shared_ptr<grpc::Channel>> Get() ABSL_LOCKS_EXCLUDED(mutex_);
  bool connected() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends the connection, even if a forked child has a descriptor of it.
  void HangUp() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const std::string socket_;
  mutable absl::Mutex mutex_;
  /// A copy of the descriptor that `channel_` owns, which shows when the connection has ended.
  Fd connection_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
};

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace expertd
