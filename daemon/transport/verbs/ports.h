// The choice of a NIC, a port and a GID.
#pragma once

#include <array>

#include "daemon/transport/transport.h"

namespace expertd::verbs {

using GidBytes = std::array<uint8_t, 16>;

struct Gid {
  int index;
  GidBytes bytes;
  bool roce_v2;
};

struct Port {
  /// "mlx5_0", and its folder in sysfs.
  std::string nic;
  std::string device;
  int number;
  bool active;
  bool ethernet;
  uint16_t lid;
  /// An ibv_mtu.
  uint8_t mtu;
  std::vector<Gid> gids;
};

/// A port, and how its packets are addressed and marked.
struct Route {
  /// "mlx5_0 port 1 (RoCE v2, GID 3, ::ffff:10.0.0.5)"
  std::string name() const;

  Port port;
  Gid gid;
  int service_level;
  int traffic_class;
};

/// Whom a route is for.
struct Whereabouts {
  /// The GPU's folder in sysfs, or nothing.
  std::string gpu;
  /// The daemon's address.
  std::string host;
  /// As for NearestNic().
  int turn = 0;
};

/// The working port nearest the GPU, or without a GPU the one that has the daemon's address, and
/// its best RoCE v2 GID. It reads the options of RouteOptions().
absl::StatusOr<Route> ChooseRoute(std::span<const Port> ports, const TransportOptions& options,
                                  const Whereabouts& whereabouts);

std::vector<std::pair<std::string_view, std::string_view>> RouteOptions();
absl::Status CheckRouteOptions(const TransportOptions& options);

}  // namespace expertd::verbs
