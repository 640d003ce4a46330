#include "daemon/supervisor/rpc/grpc_front.h"

#include <fcntl.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <sys/epoll.h>

#include <thread>

#include "absl/strings/str_format.h"
#include "daemon/common/descriptor_share.h"
#include "daemon/common/log.h"
#include "daemon/supervisor/rpc/admission.h"
#include "daemon/supervisor/rpc/connection_server.h"

namespace expertd {
namespace {

/// Users who are not admitted cannot use up the daemon's descriptors.
constexpr size_t kMaxDeniedConnections = 64;
/// Each connection of an admitted user has a thread, and gRPC ends the process if it cannot start
/// that. So a client that leaks connections is turned away well before a usual limit on threads.
constexpr size_t kMaxAdmittedConnections = 1024;
/// How long calls have to end when the daemon does.
constexpr absl::Duration kShutdownGrace = absl::Milliseconds(250);

}  // namespace

GrpcFront::GrpcFront(const Settings& settings, EventLoop& loop, Registry& registry,
                     StateFile& state_file)
    : settings_(settings),
      loop_(loop),
      registry_(registry),
      admin_(std::make_unique<Admin>(settings, registry, state_file)) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
}

GrpcFront::~GrpcFront() {
  registry_.events().Close();
  // gRPC cannot cancel a call that writes to a full socket, as to a reader that is stopped.
  Notification ended;
  std::thread cutter([&] {
    if (ended.WaitFor(2 * kShutdownGrace)) return;
    for (const auto& [fd, watched] : watched_) shutdown(fd, SHUT_RDWR);
  });
  for (auto& [fd, watched] : watched_) Retire(std::move(watched.server), kShutdownGrace);
  for (const std::future<void>& retired : retiring_) retired.wait();
  ended.Notify();
  cutter.join();
  for (const auto& [fd, watched] : watched_) loop_.Forget(fd);
}

absl::Status GrpcFront::Start() {
  // It is never undone. gRPC's shutdown can wait 10 s for a poller, and hold up the daemon's exit.
  grpc_init();
  return admin_->Start();
}

void GrpcFront::Adopt(Accepted accepted) {
  const bool admitted = Admits(settings_, accepted.peer.uid);
  if (admitted && watched_.size() - denied_.size() >= kMaxAdmittedConnections) {
    overloads_.Log(LogLevel::kError,
                   absl::StrFormat("turned pid %d away: %d connections are open already",
                                   accepted.peer.pid, kMaxAdmittedConnections));
    return;
  }
  if (!admitted) {
    while (denied_.size() >= DescriptorShare(32, kMaxDeniedConnections)) OnClosed(denied_.front());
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
  std::unique_ptr<ConnectionServer> server =
      admitted ? NewServer(connection)
               : std::make_unique<ConnectionServer>(NotAdmitted(accepted.peer.uid));
  if (stopping_) server->ReportStopping();
  server->Serve(std::move(accepted.socket));
  watched_[fd] = {std::move(duplicate), connection, std::move(server)};
}

std::unique_ptr<ConnectionServer> GrpcFront::NewServer(
    const std::shared_ptr<Connection>& connection) {
  return std::make_unique<ConnectionServer>(
      std::make_unique<WorkerService>(settings_, registry_, refused_joins_, connection,
                                      [this] { admin_->OnJoin(); }),
      std::make_unique<AdminService>(*admin_, connection->peer));
}

void GrpcFront::ReportStopping() {
  stopping_ = true;
  for (const auto& [fd, watched] : watched_) watched.server->ReportStopping();
}

void GrpcFront::ReportReloadError(absl::string_view error) { admin_->SetReloadError(error); }

int GrpcFront::metrics_port() const { return admin_->metrics_port(); }

void GrpcFront::OnClosed(int fd) {
  loop_.Forget(fd);
  Connection& connection = *watched_.at(fd).connection;
  connection.closed = true;
  if (Admits(settings_, connection.peer.uid)) {
    registry_.Disconnect(connection);
  } else {
    denied_.remove(fd);
  }
  // This also frees a handler that writes to a peer which has closed only its own direction.
  shutdown(fd, SHUT_RDWR);
  Retire(std::move(watched_.at(fd).server), absl::ZeroDuration());
  watched_.erase(fd);
}

void GrpcFront::Retire(std::unique_ptr<ConnectionServer> server, absl::Duration grace) {
  retiring_.remove_if([](const std::future<void>& retired) {
    return retired.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  std::packaged_task<void()> end([server = std::move(server), grace]() mutable {
    server->Shutdown(grace);
    server.reset();
  });
  retiring_.push_back(end.get_future());
  // A supervisor that hands over exits at once, and has no moment to join the thread.
  std::thread(std::move(end)).detach();
}

}  // namespace expertd
