// The daemon's services as plain calls, without the client library, so that tests can send
// anything.
#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "base/status.h"
#include "expertd/v1/admin.pb.h"
#include "expertd/v1/worker.pb.h"

namespace expertd::test {

/// One connection, which closes with this object.
class Stub {
 public:
  explicit Stub(const std::string& socket);
  ~Stub();

  absl::StatusOr<v1::JoinResponse> Call(const v1::JoinRequest& request,
                                        absl::Duration deadline = absl::Minutes(1));
  absl::StatusOr<v1::LeaveResponse> Call(const v1::LeaveRequest& request);
  absl::StatusOr<v1::GetSizesResponse> Call(const v1::GetSizesRequest& request);
  absl::StatusOr<v1::AllocateResponse> Call(const v1::AllocateRequest& request);
  absl::StatusOr<v1::FreeResponse> Call(const v1::FreeRequest& request);
  absl::StatusOr<v1::CreateFdTokenResponse> Call(const v1::CreateFdTokenRequest& request);
  absl::StatusOr<v1::RegisterResponse> Call(const v1::RegisterRequest& request);
  absl::StatusOr<v1::UnregisterResponse> Call(const v1::UnregisterRequest& request);
  absl::StatusOr<v1::ShareResponse> Call(const v1::ShareRequest& request);
  absl::StatusOr<v1::UnshareResponse> Call(const v1::UnshareRequest& request);
  absl::StatusOr<v1::LaunchResponse> Call(const v1::LaunchRequest& request);
  absl::StatusOr<v1::QuietResponse> Call(const v1::QuietRequest& request);
  absl::StatusOr<v1::BarrierResponse> Call(const v1::BarrierRequest& request);
  absl::StatusOr<v1::StatusResponse> Call(const v1::StatusRequest& request);
  absl::StatusOr<v1::ResetResponse> Call(const v1::ResetRequest& request);
  absl::StatusOr<v1::MaskRankResponse> Call(const v1::MaskRankRequest& request);
  absl::StatusOr<v1::WhyResponse> Call(const v1::WhyRequest& request);
  absl::StatusOr<v1::SetTimeoutResponse> Call(const v1::SetTimeoutRequest& request);
  absl::StatusOr<v1::MaskResponse> Call(const v1::MaskRequest& request);
  absl::StatusOr<v1::UnmaskResponse> Call(const v1::UnmaskRequest& request);
  absl::StatusOr<v1::DrainResponse> Call(const v1::DrainRequest& request);

 private:
  struct Services;

  const std::unique_ptr<Services> services_;
};

}  // namespace expertd::test
