#include "daemon/supervisor/rpc/denial_server.h"

#include <grpcpp/impl/server_builder_option.h>
#include <grpcpp/server_builder.h>

#include "daemon/supervisor/rpc/admission.h"
#include "proto/call_watch.h"
#include "proto/channel.h"

namespace expertd {
namespace {

/// Takes reflection out, which adds itself to every server of a program that links it.
class NoReflection final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

}  // namespace

/// Its address is its tag in the queue, which owns it while an event for it is due.
struct DenialServer::Call {
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  bool answered = false;
};

DenialServer::DenialServer(const Connections& connections) : connections_(connections) {
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<NoReflection>());
  builder.RegisterAsyncGenericService(&service_);
  queue_ = builder.AddCompletionQueue();
  server_ = builder.BuildAndStart();
  AwaitCall();
  thread_ = std::thread([this] { Run(); });
}

DenialServer::~DenialServer() {
  server_->Shutdown(GrpcDeadline(absl::ZeroDuration()));
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
    queue_->Shutdown();
  }
  thread_.join();
}

void DenialServer::AwaitCall() {
  auto* call = new Call;
  service_.RequestCall(&call->context, &call->stream, queue_.get(), queue_.get(), call);
}

void DenialServer::Run() {
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) {
    std::unique_ptr<Call> call(static_cast<Call*>(tag));
    const absl::MutexLock lock(&mutex_);
    if (call->answered || !ok || closed_) continue;
    AwaitCall();
    const auto connection = connections_.Find(call->context.peer());
    const grpc::Status denial =
        connection ? ToGrpc(NotAdmitted(connection->peer.uid)) : grpc::Status::CANCELLED;
    call->answered = true;
    Call* const finishing = call.release();
    finishing->stream.Finish(denial, finishing);
  }
}

}  // namespace expertd
