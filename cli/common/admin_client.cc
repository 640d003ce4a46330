#include "cli/common/admin_client.h"

#include <grpcpp/generic/generic_stub.h>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "cli/common/text.h"
#include "expertd/v1/admin.grpc.pb.h"
#include "proto/call_watch.h"
#include "proto/channel.h"
#include "proto/unix_socket.h"

namespace expertd::cli {
namespace {

using Stub = v1::AdminService::Stub;

template <class Request>
Request About(const std::string& group) {
  Request request;
  request.set_group(group);
  return request;
}

}  // namespace

struct AdminClient::Stubs {
  Stubs(const std::string& socket, absl::Duration wait)
      : socket(socket), wait(wait), daemon(socket) {}

  absl::StatusOr<std::shared_ptr<grpc::Channel>> Connect() {
    auto channel = daemon.Get();
    if (!channel.ok()) return Explain(ToGrpc(channel.status()));
    return channel;
  }

  CallWatch::Limit SetDeadline(grpc::ClientContext& context, absl::Duration more = {}) {
    return {watch, context, wait + more};
  }

  absl::Status Explain(const grpc::Status& status) const {
    switch (status.error_code()) {
      case grpc::UNAVAILABLE:
      case grpc::DEADLINE_EXCEEDED:
        return absl::UnavailableError(absl::StrFormat(
            "no daemon answers at %s. Start expertd, or name its socket with --socket or "
            "$EXPERTD_SOCKET.\n(%s)",
            socket, status.error_message()));
      case grpc::UNIMPLEMENTED:
        return absl::UnimplementedError(
            absl::StrFormat("the daemon at %s is too old for this command; upgrade it", socket));
      default: return {FromGrpc(status).code(), PrintableMessage(status.error_message())};
    }
  }

  template <class Request, class Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    EXPERTD_ASSIGN_OR_RETURN(const auto channel, Connect());
    grpc::ClientContext context;
    const CallWatch::Limit limit = SetDeadline(context);
    Response response;
    const grpc::Status status = (Stub(channel).*method)(&context, request, &response);
    EXPERTD_RETURN_IF_ERROR(Explain(limit.Amend(status)));
    return response;
  }

  const std::string socket;
  const absl::Duration wait;
  DaemonChannel daemon;
  CallWatch watch;
};

absl::StatusOr<AdminClient> AdminClient::Open(std::string_view socket, absl::Duration wait) {
  AdminClient client;
  EXPERTD_ASSIGN_OR_RETURN(client.socket_, SocketPath(socket));
  client.stubs_ = std::make_shared<Stubs>(client.socket_, wait);
  return client;
}

absl::StatusOr<v1::StatusResponse> AdminClient::Status(const std::string& group) const {
  return stubs_->Call(&Stub::Status, About<v1::StatusRequest>(group));
}

absl::StatusOr<v1::WhyResponse> AdminClient::Why(const std::string& group) const {
  return stubs_->Call(&Stub::Why, About<v1::WhyRequest>(group));
}

absl::StatusOr<v1::ActivityResponse> AdminClient::Activity(const std::string& group) const {
  return stubs_->Call(&Stub::Activity, About<v1::ActivityRequest>(group));
}

absl::Status AdminClient::Trace(const std::string& group,
                                absl::FunctionRef<absl::Status(const std::string&)> write) const {
  EXPERTD_ASSIGN_OR_RETURN(const auto channel, stubs_->Connect());
  Stub admin(channel);
  grpc::ClientContext context;
  // The trace of a large node is many megabytes.
  const CallWatch::Limit limit = stubs_->SetDeadline(context, absl::Minutes(1));
  const auto reader = admin.Trace(&context, About<v1::TraceRequest>(group));
  for (v1::TraceResponse response; reader->Read(&response);) {
    EXPERTD_RETURN_IF_ERROR(write(response.piece()));
  }
  return stubs_->Explain(limit.Amend(reader->Finish()));
}

absl::Status AdminClient::Events(const v1::EventsRequest& request,
                                 absl::FunctionRef<absl::Status(const v1::Event&)> take) const {
  // The stream can have no deadline, so another call finds out whether the daemon answers.
  EXPERTD_RETURN_IF_ERROR(Status().status());
  EXPERTD_ASSIGN_OR_RETURN(const auto channel, stubs_->Connect());
  Stub admin(channel);
  grpc::ClientContext context;
  const auto reader = admin.Events(&context, request);
  for (v1::EventsResponse response; reader->Read(&response);) {
    for (const v1::Event& event : response.events()) EXPERTD_RETURN_IF_ERROR(take(event));
  }
  // Only a daemon that is stopping cancels the call.
  const grpc::Status status = reader->Finish();
  if (status.error_code() != grpc::CANCELLED) return stubs_->Explain(status);
  return stubs_->Explain({grpc::UNAVAILABLE, "the daemon has stopped"});
}

absl::Status AdminClient::SetTimeout(const std::string& group, absl::Duration timeout) const {
  auto request = About<v1::SetTimeoutRequest>(group);
  request.set_timeout_ms(absl::ToInt64Milliseconds(timeout));
  return stubs_->Call(&Stub::SetTimeout, request).status();
}

absl::Status AdminClient::Mask(const std::string& group, int rank) const {
  auto request = About<v1::MaskRequest>(group);
  request.set_rank(rank);
  return stubs_->Call(&Stub::Mask, request).status();
}

absl::Status AdminClient::Unmask(const std::string& group, int rank) const {
  auto request = About<v1::UnmaskRequest>(group);
  request.set_rank(rank);
  return stubs_->Call(&Stub::Unmask, request).status();
}

absl::Status AdminClient::Drain(bool cancel) const {
  v1::DrainRequest request;
  request.set_cancel(cancel);
  return stubs_->Call(&Stub::Drain, request).status();
}

absl::Status AdminClient::CheckHealth() const {
  EXPERTD_ASSIGN_OR_RETURN(const auto channel, stubs_->Connect());
  grpc::GenericStub generic(channel);
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  const CallWatch::Limit limit = stubs_->SetDeadline(context);
  // An empty request asks after the whole server, so the call needs no generated code.
  const grpc::Slice empty;
  const auto call = generic.PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check",
                                             grpc::ByteBuffer(&empty, 1), &queue);
  grpc::ByteBuffer reply;
  grpc::Status status;
  void* tag = &status;
  call->StartCall();
  call->Finish(&reply, &status, tag);
  bool finished = false;
  queue.Next(&tag, &finished);
  return stubs_->Explain(limit.Amend(status));
}

}  // namespace expertd::cli
