// The choice of NICs, their ports and their GIDs.
#pragma once

#include <array>

#include "daemon/transport/common/topology.h"
#include "daemon/transport/common/transport.h"
#include "daemon/transport/verbs/nccl_settings.h"

namespace expertd::verbs {

using GidBytes = std::array<uint8_t, 16>;

struct Gid {
  int index;
  GidBytes bytes;
  bool roce_v2;
  /// Whether an interface of this network namespace has its address. A NIC that pods share also
  /// lists those of the host and of other pods.
  bool ours = false;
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
  /// In Gb/s, or 0 if it is not known.
  double rate = 0;
  /// Whether its packets need a global routing header within a subnet too.
  bool needs_grh = false;
};

/// A port, and how its packets are addressed and marked.
struct Route {
  /// "mlx5_0 port 1 (RoCE v2, GID 3, ::ffff:10.0.0.5)"
  std::string name() const;

  Port port;
  Gid gid;
  int service_level;
  int traffic_class;
  int pkey_index;
  /// 0 unless the operator has set it.
  int timeout_exponent;
};

/// The rank's share of the working ports nearest its GPU, or without a GPU the one that has the
/// daemon's address, each with its best RoCE v2 GID. There is at least one. The options of
/// RouteOptions() come first, and `nccl` fills in what they leave open.
absl::StatusOr<std::vector<Route>> ChooseRoutes(std::span<const Port> ports,
                                                const TransportOptions& options,
                                                const Whereabouts& whereabouts,
                                                const NcclSettings& nccl = {});

std::vector<std::pair<std::string_view, std::string_view>> RouteOptions();
absl::Status CheckRouteOptions(const TransportOptions& options);

}  // namespace expertd::verbs
