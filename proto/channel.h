#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <memory>
#include <string>

#include "absl/status/status.h"

namespace expertd {

/// A channel to the daemon at `socket`, fit to carry a membership: it shares its connection with no
/// other channel, and never closes it for idleness. It connects at the first call, and retries
/// often enough for a call with wait_for_ready to find a new daemon promptly.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& socket);

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace expertd
