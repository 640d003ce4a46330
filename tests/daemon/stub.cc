#include "tests/daemon/stub.h"

#include "expertd/v1/admin.grpc.pb.h"
#include "expertd/v1/worker.grpc.pb.h"
#include "proto/call_watch.h"
#include "proto/channel.h"

namespace expertd::test {
namespace {

using Worker = v1::WorkerService::Stub;
using Admin = v1::AdminService::Stub;

/// Names the service of a call.
template <class Service>
struct Via {
  DaemonChannel& daemon;
};

template <class Service, class Request, class Response>
absl::StatusOr<Response> Invoke(Via<Service> via,
                                grpc::Status (Service::*method)(grpc::ClientContext*,
                                                                const Request&, Response*),
                                const Request& request,
                                absl::Duration deadline = absl::Minutes(1)) {
  EXPERTD_ASSIGN_OR_RETURN(const auto channel, via.daemon.Get());
  Service service(channel);
  grpc::ClientContext context;
  context.set_deadline(GrpcDeadline(deadline));
  Response response;
  EXPERTD_RETURN_IF_ERROR(FromGrpc((service.*method)(&context, request, &response)));
  return response;
}

}  // namespace

struct Stub::Services {
  explicit Services(const std::string& socket) : daemon(socket) {}

  DaemonChannel daemon;
  Via<Worker> worker{daemon};
  Via<Admin> admin{daemon};
};

Stub::Stub(const std::string& socket) : services_(std::make_unique<Services>(socket)) {}

Stub::~Stub() = default;

absl::StatusOr<v1::JoinResponse> Stub::Call(const v1::JoinRequest& request,
                                            absl::Duration deadline) {
  return Invoke(services_->worker, &Worker::Join, request, deadline);
}

absl::StatusOr<v1::LeaveResponse> Stub::Call(const v1::LeaveRequest& request) {
  return Invoke(services_->worker, &Worker::Leave, request);
}

absl::StatusOr<v1::GetSizesResponse> Stub::Call(const v1::GetSizesRequest& request) {
  return Invoke(services_->worker, &Worker::GetSizes, request);
}

absl::StatusOr<v1::AllocateResponse> Stub::Call(const v1::AllocateRequest& request) {
  return Invoke(services_->worker, &Worker::Allocate, request);
}

absl::StatusOr<v1::FreeResponse> Stub::Call(const v1::FreeRequest& request) {
  return Invoke(services_->worker, &Worker::Free, request);
}

absl::StatusOr<v1::CreateFdTokenResponse> Stub::Call(const v1::CreateFdTokenRequest& request) {
  return Invoke(services_->worker, &Worker::CreateFdToken, request);
}

absl::StatusOr<v1::RegisterResponse> Stub::Call(const v1::RegisterRequest& request) {
  return Invoke(services_->worker, &Worker::Register, request);
}

absl::StatusOr<v1::UnregisterResponse> Stub::Call(const v1::UnregisterRequest& request) {
  return Invoke(services_->worker, &Worker::Unregister, request);
}

absl::StatusOr<v1::ShareResponse> Stub::Call(const v1::ShareRequest& request) {
  return Invoke(services_->worker, &Worker::Share, request);
}

absl::StatusOr<v1::UnshareResponse> Stub::Call(const v1::UnshareRequest& request) {
  return Invoke(services_->worker, &Worker::Unshare, request);
}

absl::StatusOr<v1::LaunchResponse> Stub::Call(const v1::LaunchRequest& request) {
  return Invoke(services_->worker, &Worker::Launch, request);
}

absl::StatusOr<v1::QuietResponse> Stub::Call(const v1::QuietRequest& request) {
  return Invoke(services_->worker, &Worker::Quiet, request);
}

absl::StatusOr<v1::BarrierResponse> Stub::Call(const v1::BarrierRequest& request) {
  return Invoke(services_->worker, &Worker::Barrier, request);
}

absl::StatusOr<v1::StatusResponse> Stub::Call(const v1::StatusRequest& request) {
  return Invoke(services_->admin, &Admin::Status, request);
}

absl::StatusOr<v1::ResetResponse> Stub::Call(const v1::ResetRequest& request) {
  return Invoke(services_->worker, &Worker::Reset, request);
}

absl::StatusOr<v1::MaskRankResponse> Stub::Call(const v1::MaskRankRequest& request) {
  return Invoke(services_->worker, &Worker::MaskRank, request);
}

absl::StatusOr<v1::WhyResponse> Stub::Call(const v1::WhyRequest& request) {
  return Invoke(services_->admin, &Admin::Why, request);
}

absl::StatusOr<v1::SetTimeoutResponse> Stub::Call(const v1::SetTimeoutRequest& request) {
  return Invoke(services_->admin, &Admin::SetTimeout, request);
}

absl::StatusOr<v1::MaskResponse> Stub::Call(const v1::MaskRequest& request) {
  return Invoke(services_->admin, &Admin::Mask, request);
}

absl::StatusOr<v1::UnmaskResponse> Stub::Call(const v1::UnmaskRequest& request) {
  return Invoke(services_->admin, &Admin::Unmask, request);
}

absl::StatusOr<v1::DrainResponse> Stub::Call(const v1::DrainRequest& request) {
  return Invoke(services_->admin, &Admin::Drain, request);
}

}  // namespace expertd::test
