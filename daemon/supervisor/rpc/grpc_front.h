#pragma once

#include <future>
#include <list>
#include <map>
#include <memory>

#include "daemon/common/refusal_log.h"
#include "daemon/common/settings.h"
#include "daemon/supervisor/callers/connection.h"
#include "daemon/supervisor/callers/listener.h"
#include "daemon/supervisor/event_loop.h"
#include "daemon/supervisor/handover/state_file.h"
#include "daemon/supervisor/registry.h"

namespace expertd {

class Admin;
class ConnectionServer;

/// The gRPC side of the daemon. It takes connections that the supervisor has accepted, because
/// gRPC's own listener tells neither who a peer is nor when its connection closes.
class GrpcFront {
 public:
  GrpcFront(const Settings& settings, EventLoop& loop, Registry& registry, StateFile& state_file);
  /// Cancels calls that do not end within a moment, and waits for their handlers.
  ~GrpcFront();

  /// Starts what serves the operator beside gRPC. It comes before Adopt().
  absl::Status Start();
  void Adopt(Accepted accepted);
  /// Makes the health service answer NOT_SERVING.
  void ReportStopping();
  /// Makes the status and the metrics show why a reload has been refused.
  void ReportReloadError(absl::string_view error);
  /// 0 if it serves no metrics.
  int metrics_port() const;

 private:
  struct Watched {
    /// A duplicate of gRPC's descriptor, which stays valid when gRPC closes its own.
    Fd socket;
    std::shared_ptr<Connection> connection;
    std::unique_ptr<ConnectionServer> server;
  };

  std::unique_ptr<ConnectionServer> NewServer(const std::shared_ptr<Connection>& connection);
  void OnClosed(int fd);
  /// Ends a server on another thread, since its handlers may take seconds to return.
  void Retire(std::unique_ptr<ConnectionServer> server, absl::Duration grace);

  const Settings& settings_;
  EventLoop& loop_;
  Registry& registry_;
  const std::unique_ptr<Admin> admin_;
  bool stopping_ = false;
  std::map<int, Watched> watched_;
  /// The keys in `watched_` of users who are not admitted, oldest first.
  std::list<int> denied_;
  RefusalLog denials_;
  RefusalLog overloads_;
  RefusalLog refused_joins_;
  /// Each is ready once its server has been destroyed.
  std::list<std::future<void>> retiring_;
};

}  // namespace expertd
