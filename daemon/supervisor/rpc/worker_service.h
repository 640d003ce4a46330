#pragma once

#include <functional>
#include <memory>

#include "daemon/common/refusal_log.h"
#include "daemon/supervisor/callers/connection.h"
#include "daemon/supervisor/registry.h"
#include "expertd/v1/worker.grpc.pb.h"

namespace expertd {

/// Serves the workers of one connection. proto/expertd/v1/worker.proto has the contract of each
/// call.
class WorkerService final : public v1::WorkerService::Service {
 public:
  WorkerService(const Settings& settings, Registry& registry, RefusalLog& refusals,
                std::shared_ptr<const Connection> connection, std::function<void()> on_join)
      : settings_(settings),
        registry_(registry),
        refusals_(refusals),
        connection_(std::move(connection)),
        on_join_(std::move(on_join)) {}

  using Context = grpc::ServerContext;
  grpc::Status Join(Context* context, const v1::JoinRequest* request,
                    v1::JoinResponse* response) override;
  grpc::Status Leave(Context* context, const v1::LeaveRequest* request,
                     v1::LeaveResponse* response) override;
  grpc::Status GetSizes(Context* context, const v1::GetSizesRequest* request,
                        v1::GetSizesResponse* response) override;
  grpc::Status Allocate(Context* context, const v1::AllocateRequest* request,
                        v1::AllocateResponse* response) override;
  grpc::Status Free(Context* context, const v1::FreeRequest* request,
                    v1::FreeResponse* response) override;
  grpc::Status CreateFdToken(Context* context, const v1::CreateFdTokenRequest* request,
                             v1::CreateFdTokenResponse* response) override;
  grpc::Status Share(Context* context, const v1::ShareRequest* request,
                     v1::ShareResponse* response) override;
  grpc::Status Unshare(Context* context, const v1::UnshareRequest* request,
                       v1::UnshareResponse* response) override;
  grpc::Status Register(Context* context, const v1::RegisterRequest* request,
                        v1::RegisterResponse* response) override;
  grpc::Status Unregister(Context* context, const v1::UnregisterRequest* request,
                          v1::UnregisterResponse* response) override;
  grpc::Status Launch(Context* context, const v1::LaunchRequest* request,
                      v1::LaunchResponse* response) override;
  grpc::Status Quiet(Context* context, const v1::QuietRequest* request,
                     v1::QuietResponse* response) override;
  grpc::Status Barrier(Context* context, const v1::BarrierRequest* request,
                       v1::BarrierResponse* response) override;
  grpc::Status Reset(Context* context, const v1::ResetRequest* request,
                     v1::ResetResponse* response) override;
  grpc::Status MaskRank(Context* context, const v1::MaskRankRequest* request,
                        v1::MaskRankResponse* response) override;
  grpc::Status GetWindows(Context* context, const v1::GetWindowsRequest* request,
                          v1::GetWindowsResponse* response) override;

 private:
  grpc::Status WithMember(const std::string& session,
                          absl::FunctionRef<absl::Status(Member&)> body) const;

  const Settings& settings_;
  Registry& registry_;
  RefusalLog& refusals_;
  const std::shared_ptr<const Connection> connection_;
  const std::function<void()> on_join_;
};

}  // namespace expertd
