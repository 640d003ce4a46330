#pragma once

#include <map>
#include <memory>

#include "daemon/common/settings.h"
#include "daemon/supervisor/event_loop.h"
#include "daemon/supervisor/registry.h"
#include "daemon/supervisor/rpc/connections.h"
#include "daemon/supervisor/rpc/listener.h"

namespace expertd {

/// The gRPC side of the daemon. It takes connections that the supervisor has accepted, because
/// gRPC's own listener tells neither who a peer is nor when its connection closes.
class GrpcFront {
 public:
  GrpcFront(const Settings& settings, EventLoop& loop, Registry& registry);
  /// Cancels calls that do not end within a moment, and waits for their handlers.
  ~GrpcFront();

  /// Starts what serves the operator beside gRPC. It comes before Adopt().
  absl::Status Start();
  void Adopt(Accepted accepted);
  /// Makes the health service answer NOT_SERVING.
  void ReportStopping();

 private:
  struct Servers;

  struct Watched {
    /// A duplicate of gRPC's descriptor, which stays valid when gRPC closes its own.
    Fd socket;
    std::shared_ptr<Connection> connection;
  };

  void OnClosed(int fd);

  const Settings& settings_;
  EventLoop& loop_;
  Registry& registry_;
  Connections connections_;
  std::map<int, Watched> watched_;
  int denied_ = 0;
  const std::unique_ptr<Servers> servers_;
};

}  // namespace expertd
