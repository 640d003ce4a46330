#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "expertd/v1/admin.pb.h"

namespace expertd::cli {

/// Calls a daemon. A call returns Unavailable if none answers within `wait`. admin.proto has the
/// contract of each.
class AdminClient {
 public:
  /// An empty `socket` means $EXPERTD_SOCKET, else the default.
  static absl::StatusOr<AdminClient> Open(std::string_view socket,
                                          absl::Duration wait = absl::Seconds(5));

  const std::string& socket() const { return socket_; }

  absl::StatusOr<v1::StatusResponse> Status(const std::string& group = "") const;
  absl::StatusOr<v1::WhyResponse> Why(const std::string& group) const;
  absl::StatusOr<v1::ActivityResponse> Activity(const std::string& group) const;
  absl::Status Trace(const std::string& group,
                     absl::FunctionRef<absl::Status(const std::string& piece)> write) const;
  /// Only the first answer has to come within `wait`. An error of `take` ends the call.
  absl::Status Events(const v1::EventsRequest& request,
                      absl::FunctionRef<absl::Status(const v1::Event&)> take) const;
  absl::Status SetTimeout(const std::string& group, absl::Duration timeout) const;
  absl::Status Mask(const std::string& group, int rank) const;
  absl::Status Unmask(const std::string& group, int rank) const;
  absl::Status Drain(bool cancel) const;
  /// The standard health check, which is as bare as a round trip to the daemon gets.
  absl::Status CheckHealth() const;

 private:
  /// Keeps gRPC's headers, which are slow to compile, out of this one.
  struct Stubs;

  std::string socket_;
  std::shared_ptr<Stubs> stubs_;
};

}  // namespace expertd::cli
