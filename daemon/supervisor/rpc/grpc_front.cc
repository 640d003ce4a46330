#include "daemon/supervisor/rpc/grpc_front.h"

#include <fcntl.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <sys/epoll.h>

#include <thread>

#include "absl/strings/str_format.h"
#include "daemon/common/descriptor_share.h"
#include "daemon/common/log.h"
#include "daemon/supervisor/rpc/admin_service.h"
#include "daemon/supervisor/rpc/admission.h"
#include "daemon/supervisor/rpc/denial_server.h"
#include "daemon/supervisor/rpc/worker_service.h"
#include "proto/call_watch.h"

namespace expertd {
namespace {

/// Users who are not admitted cannot use up the daemon's descriptors.
constexpr size_t kMaxDeniedConnections = 64;
/// Idle threads that gRPC keeps. With fewer than there are busy ranks, it starts one for each call.
constexpr int kIdleThreads = 16;
/// How long calls have to end when the daemon does.
constexpr absl::Duration kShutdownGrace = absl::Milliseconds(250);

}  // namespace

struct GrpcFront::Servers {
  Servers(const Settings& settings, Registry& registry, const Connections& connections,
          StateFile& state_file)
      : denial(connections),
        worker(settings, registry, connections, [this] { admin.OnJoin(); }),
        admin(settings, registry, connections, state_file) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.RegisterService(&worker).RegisterService(&admin);
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleThreads);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    server = builder.BuildAndStart();
    for (const char* name :
         {v1::WorkerService::service_full_name(), v1::AdminService::service_full_name()}) {
      server->GetHealthCheckService()->SetServingStatus(name, true);
    }
  }

  DenialServer denial;
  WorkerService worker;
  AdminService admin;
  std::unique_ptr<grpc::Server> server;
};

GrpcFront::GrpcFront(const Settings& settings, EventLoop& loop, Registry& registry,
                     StateFile& state_file)
    : settings_(settings),
      loop_(loop),
      registry_(registry),
      servers_(std::make_unique<Servers>(settings, registry, connections_, state_file)) {}

GrpcFront::~GrpcFront() {
  registry_.events().Close();
  // gRPC cannot cancel a call that writes to a full socket, as to a reader that is stopped.
  Notification ended;
  std::thread cutter([&] {
    if (ended.WaitFor(2 * kShutdownGrace)) return;
    for (const auto& [fd, watched] : watched_) shutdown(fd, SHUT_RDWR);
  });
  servers_->server->Shutdown(GrpcDeadline(kShutdownGrace));
  ended.Notify();
  cutter.join();
  for (const auto& [fd, watched] : watched_) loop_.Forget(fd);
}

absl::Status GrpcFront::Start() {
  // It is never undone. gRPC's shutdown can wait 10 s for a poller, and hold up the daemon's exit.
  grpc_init();
  return servers_->admin.Start();
}

void GrpcFront::Adopt(Accepted accepted) {
  const bool admitted = Admits(settings_, accepted.peer.uid);
  if (!admitted) {
    while (denied_.size() >= DescriptorShare(32, kMaxDeniedConnections)) {
      shutdown(denied_.front(), SHUT_RDWR);
      OnClosed(denied_.front());
    }
    denials_.Log(LogLevel::kWarning, absl::StrFormat("denied pid %d: %s", accepted.peer.pid,
                                                     NotAdmitted(accepted.peer.uid).message()));
  }
  Fd duplicate(fcntl(accepted.socket.get(), F_DUPFD_CLOEXEC, 0));
  const int fd = duplicate.get();
  if (!loop_.Watch(fd, EPOLLRDHUP, [this, fd] { OnClosed(fd); }).ok()) {
    overloads_.Log(LogLevel::kError, "turned a connection away: cannot watch it");
    return;
  }
  if (!admitted) denied_.push_back(fd);
  const auto connection = std::make_shared<Connection>(accepted.peer);
  watched_[fd] = {std::move(duplicate), connection};
  connections_.Add(accepted.socket.get(), connection);
  grpc::AddInsecureChannelFromFd(admitted ? servers_->server.get() : &servers_->denial.server(),
                                 accepted.socket.release());
}

void GrpcFront::ReportStopping() { servers_->server->GetHealthCheckService()->Shutdown(); }

void GrpcFront::ReportReloadError(absl::string_view error) {
  servers_->admin.SetReloadError(error);
}

int GrpcFront::metrics_port() const { return servers_->admin.metrics_port(); }

void GrpcFront::OnClosed(int fd) {
  loop_.Forget(fd);
  Connection& connection = *watched_.at(fd).connection;
  connection.closed = true;
  if (Admits(settings_, connection.peer.uid)) {
    registry_.Disconnect(connection);
  } else {
    denied_.remove(fd);
  }
  watched_.erase(fd);
}

}  // namespace expertd
