#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "expertd/v1/admin.pb.h"

namespace expertd::cli {

/// Calls a daemon. A call returns Unavailable if none answers within a few seconds.
class AdminClient {
 public:
  /// An empty `socket` means $EXPERTD_SOCKET, else the default.
  static absl::StatusOr<AdminClient> Open(std::string_view socket);

  const std::string& socket() const { return socket_; }

  absl::StatusOr<v1::StatusResponse> Status() const;
  /// The standard health check, which is as bare as a round trip to the daemon gets.
  absl::Status CheckHealth() const;

 private:
  /// Keeps gRPC's headers, which are slow to compile, out of this one.
  struct Stubs;

  std::string socket_;
  std::shared_ptr<Stubs> stubs_;
};

}  // namespace expertd::cli
