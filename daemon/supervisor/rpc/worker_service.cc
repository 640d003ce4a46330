#include "daemon/supervisor/rpc/worker_service.h"

#include "absl/strings/str_format.h"
#include "kernels/host/commands.h"
#include "kernels/host/failures.h"
#include "proto/channel.h"
#include "proto/convert.h"

namespace expertd {
namespace {

/// A caller that has given up would never see the failure, so that stays for the next report.
template <class Response>
void ReportFailure(const grpc::ServerContext& context, Member& member, Response& response) {
  if (!LastFailure(member.page().board()) || context.IsCancelled()) return;
  if (std::optional<v1::Failure> failure = member.TakeFailure()) {
    *response.mutable_failure() = *std::move(failure);
  }
}

absl::Status ComputeSizes(const v1::GetSizesRequest& request, v1::GetSizesResponse& response) {
  const Shape shape = FromProto(request.shape());
  EXPERTD_ASSIGN_OR_RETURN(
      const uint64_t handle_bytes,
      HandleBytesFor(shape, request.ranks(), request.tokens(), request.capacity()));
  response.set_handle_bytes(handle_bytes);
  if (shape.max_tokens == 0) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t slot_bytes, SlotBytesFor(shape, request.ranks()));
  response.set_slot_bytes(slot_bytes);
  return absl::OkStatus();
}

}  // namespace

grpc::Status WorkerService::Join(Context* context, const v1::JoinRequest* request,
                                 v1::JoinResponse* response) {
  const absl::StatusOr<JoinPlan> plan = PlanJoin(*request, settings_);
  absl::StatusOr<v1::JoinResponse> joined =
      plan.ok() ? registry_.Join(*plan, connection_, [context] { return context->IsCancelled(); })
                : plan.status();
  if (!joined.ok()) {
    refusals_.Log(LogLevel::kWarning,
                  absl::StrFormat("pid %d did not join: %s", connection_->peer.pid,
                                  joined.status().message()),
                  {{"group", request->group().substr(0, 256)},
                   {"rank", request->rank()},
                   {"event", "refused"}});
    return ToGrpc(joined.status());
  }
  on_join_();
  *response = *std::move(joined);
  return grpc::Status::OK;
}

grpc::Status WorkerService::Leave(Context* /*context*/, const v1::LeaveRequest* request,
                                  v1::LeaveResponse* /*response*/) {
  return WithMember(request->session(), [&](Member& member) {
    registry_.Leave(member);
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::GetSizes(Context* /*context*/, const v1::GetSizesRequest* request,
                                     v1::GetSizesResponse* response) {
  return ToGrpc(ComputeSizes(*request, *response));
}

grpc::Status WorkerService::Allocate(Context* /*context*/, const v1::AllocateRequest* request,
                                     v1::AllocateResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t offset, member.Allocate(request->bytes()));
    response->mutable_buffer()->set_region(kHeapRegion);
    response->mutable_buffer()->set_offset(offset);
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::Free(Context* /*context*/, const v1::FreeRequest* request,
                                 v1::FreeResponse* /*response*/) {
  return WithMember(request->session(),
                    [&](Member& member) { return member.Free(request->buffer()); });
}

grpc::Status WorkerService::CreateFdToken(Context* /*context*/,
                                          const v1::CreateFdTokenRequest* request,
                                          v1::CreateFdTokenResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(*response->mutable_fd_token(), member.fd_tokens().Expect());
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::Register(Context* /*context*/, const v1::RegisterRequest* request,
                                     v1::RegisterResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const uint32_t region, member.Register(*request));
    response->set_region(region);
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::Unregister(Context* /*context*/, const v1::UnregisterRequest* request,
                                       v1::UnregisterResponse* /*response*/) {
  return WithMember(request->session(),
                    [&](Member& member) { return member.Unregister(request->region()); });
}

grpc::Status WorkerService::Share(Context* /*context*/, const v1::ShareRequest* request,
                                  v1::ShareResponse* /*response*/) {
  return WithMember(request->session(), [&](Member& member) { return member.Share(*request); });
}

grpc::Status WorkerService::Unshare(Context* /*context*/, const v1::UnshareRequest* request,
                                    v1::UnshareResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const bool closed, member.Unshare(*request));
    response->set_closed(closed);
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::Launch(Context* context, const v1::LaunchRequest* request,
                                   v1::LaunchResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(wire::Reply reply, member.Launch(*request));
    response->mutable_reads()->Swap(reply.mutable_reads());
    if (request->wait() && !request->keep_failure()) ReportFailure(*context, member, *response);
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::Quiet(Context* context, const v1::QuietRequest* request,
                                  v1::QuietResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_RETURN_IF_ERROR(member.Quiet());
    ReportFailure(*context, member, *response);
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::Barrier(Context* context, const v1::BarrierRequest* request,
                                    v1::BarrierResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    v1::LaunchRequest barrier;
    barrier.mutable_command()->set_operation(v1::OPERATION_BARRIER);
    barrier.mutable_command()->set_lane(request->lane());
    barrier.set_wait(true);
    EXPERTD_RETURN_IF_ERROR(member.Launch(barrier).status());
    ReportFailure(*context, member, *response);
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::Reset(Context* context, const v1::ResetRequest* request,
                                  v1::ResetResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    if (request->wait_ms() < 0) {
      return absl::InvalidArgumentError(
          absl::StrFormat("`wait_ms` is %d, but must not be negative", request->wait_ms()));
    }
    EXPERTD_ASSIGN_OR_RETURN(const auto group, registry_.FindGroup(member.plan().request.group()));
    EXPERTD_ASSIGN_OR_RETURN(
        *response, group->Reset(member, *request, [context] { return context->IsCancelled(); }));
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::MaskRank(Context* /*context*/, const v1::MaskRankRequest* request,
                                     v1::MaskRankResponse* /*response*/) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const auto group, registry_.FindGroup(member.plan().request.group()));
    return group->Mask(request->rank(), member.rank());
  });
}

grpc::Status WorkerService::GetWindows(Context* /*context*/, const v1::GetWindowsRequest* request,
                                       v1::GetWindowsResponse* response) {
  return WithMember(request->session(), [&](Member& member) {
    EXPERTD_ASSIGN_OR_RETURN(const auto group, registry_.FindGroup(member.plan().request.group()));
    const NodeWindows windows = group->WindowsFor(member);
    response->mutable_window_ids()->Add(windows.ids.begin(), windows.ids.end());
    if (std::ranges::equal(windows.ids, request->window_ids())) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(*response->mutable_fd_token(), member.Offer(windows));
    return absl::OkStatus();
  });
}

grpc::Status WorkerService::WithMember(const std::string& session,
                                       absl::FunctionRef<absl::Status(Member&)> body) const {
  const absl::StatusOr<std::shared_ptr<Member>> member = registry_.Find(session);
  return ToGrpc(member.ok() ? body(**member) : member.status());
}

}  // namespace expertd
