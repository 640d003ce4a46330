#include "daemon/supervisor/rpc/connection_server.h"

#include <grpcpp/ext/health_check_service_server_builder_option.h>
#include <grpcpp/impl/server_builder_option.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include "proto/call_watch.h"
#include "proto/channel.h"

namespace expertd {
namespace {

/// The most idle threads that gRPC keeps. With fewer than there are busy ranks on the connection,
/// it starts one for each call.
constexpr int kIdleThreads = 16;

class Denial final : public grpc::CallbackGenericService {
 public:
  explicit Denial(grpc::Status status) : status_(std::move(status)) {}

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* /*context*/) override {
    struct Answer final : grpc::ServerGenericBidiReactor {
      explicit Answer(const grpc::Status& status) { Finish(status); }
      void OnDone() override { delete this; }
    };
    return new Answer(status_);
  }

 private:
  const grpc::Status status_;
};

/// Takes reflection out, which adds itself to every server of a program that links it.
class NoReflection final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

}  // namespace

ConnectionServer::ConnectionServer(std::unique_ptr<WorkerService> worker,
                                   std::unique_ptr<AdminService> admin)
    : worker_(std::move(worker)), admin_(std::move(admin)) {
  grpc::ServerBuilder builder;
  builder.RegisterService(worker_.get()).RegisterService(admin_.get());
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleThreads);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  server_ = builder.BuildAndStart();
  for (const char* name :
       {v1::WorkerService::service_full_name(), v1::AdminService::service_full_name()}) {
    server_->GetHealthCheckService()->SetServingStatus(name, true);
  }
}

ConnectionServer::ConnectionServer(const absl::Status& denial)
    : denial_(std::make_unique<Denial>(ToGrpc(denial))) {
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<NoReflection>());
  builder.SetOption(std::make_unique<grpc::HealthCheckServiceServerBuilderOption>(nullptr));
  builder.RegisterCallbackGenericService(denial_.get());
  server_ = builder.BuildAndStart();
}

void ConnectionServer::Serve(Fd socket) {
  grpc::AddInsecureChannelFromFd(server_.get(), socket.release());
}

void ConnectionServer::ReportStopping() {
  if (denial_ == nullptr) server_->GetHealthCheckService()->Shutdown();
}

void ConnectionServer::Shutdown(absl::Duration grace) { server_->Shutdown(GrpcDeadline(grace)); }

}  // namespace expertd
