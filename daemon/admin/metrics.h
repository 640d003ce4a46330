#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/admin/node_view.h"
#include "daemon/common/tcp_port.h"

namespace expertd {

/// Serves GET /metrics. No series is kept between scrapes, so those of a group end with the group.
class MetricsServer {
 public:
  /// `address` is HOST:PORT. Port 0 means `preferred_port` if that is free, or else any port.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Bind(const std::string& address,
                                                             int preferred_port = 0);
  void Serve(NodeView node);

  /// HOST:PORT, with the port that was actually bound.
  const std::string& address() const { return address_; }
  int port() const { return port_->port(); }

 private:
  MetricsServer(std::unique_ptr<TcpPort> port, std::string address)
      : port_(std::move(port)), address_(std::move(address)) {}

  const std::unique_ptr<TcpPort> port_;
  const std::string address_;
};

}  // namespace expertd
