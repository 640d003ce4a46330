#include "cli/admin_client.h"

#include <grpcpp/generic/generic_stub.h>

#include <chrono>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "expertd/v1/admin.grpc.pb.h"
#include "proto/channel.h"
#include "proto/unix_socket.h"

namespace expertd::cli {
namespace {

void SetDeadline(grpc::ClientContext& context) {
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(5));
}

absl::Status Explain(const grpc::Status& status, const std::string& socket) {
  if (status.error_code() != grpc::UNAVAILABLE && status.error_code() != grpc::DEADLINE_EXCEEDED) {
    return FromGrpc(status);
  }
  return absl::UnavailableError(
      absl::StrFormat("no daemon answers at %s. Start expertd, or name its socket with --socket or "
                      "$EXPERTD_SOCKET.\n(%s)",
                      socket, status.error_message()));
}

}  // namespace

struct AdminClient::Stubs {
  explicit Stubs(const std::shared_ptr<grpc::Channel>& channel)
      : admin(channel), generic(channel) {}

  v1::AdminService::Stub admin;
  grpc::GenericStub generic;
};

absl::StatusOr<AdminClient> AdminClient::Open(std::string_view socket) {
  AdminClient client;
  EXPERTD_ASSIGN_OR_RETURN(client.socket_, SocketPath(socket));
  client.stubs_ = std::make_shared<Stubs>(OpenChannel(client.socket_));
  return client;
}

absl::StatusOr<v1::StatusResponse> AdminClient::Status() const {
  grpc::ClientContext context;
  SetDeadline(context);
  v1::StatusResponse response;
  EXPERTD_RETURN_IF_ERROR(Explain(stubs_->admin.Status(&context, {}, &response), socket_));
  return response;
}

absl::Status AdminClient::CheckHealth() const {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  SetDeadline(context);
  // An empty request asks after the whole server, so the call needs no generated code.
  const grpc::Slice empty;
  const auto call = stubs_->generic.PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check",
                                                     grpc::ByteBuffer(&empty, 1), &queue);
  grpc::ByteBuffer reply;
  grpc::Status status;
  void* tag = &status;
  call->StartCall();
  call->Finish(&reply, &status, tag);
  bool finished = false;
  queue.Next(&tag, &finished);
  return Explain(status, socket_);
}

}  // namespace expertd::cli
