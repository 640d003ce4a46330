#pragma once

#include "daemon/transport/common/topology.h"
#include "daemon/transport/common/transport.h"
#include "daemon/transport/fabric/library.h"

namespace expertd::fabric {

/// A provider, on one NIC or interface.
struct Provider {
  /// Chooses EFA or CXI on the rank's share of the NICs nearest its GPU, else `tcp` on the
  /// interface that has the daemon's address, unless the options say otherwise. There is at least
  /// one result. `others` is as for OwnAddress(). The caller must have bound the GPU, since
  /// providers call CUDA as they start.
  static absl::StatusOr<std::vector<Provider>> Choose(const TransportOptions& options,
                                                      const NicAccess& access,
                                                      const Whereabouts& whereabouts,
                                                      std::span<const std::string> others = {});
  /// The option for how many NICs to take, or 0.
  static absl::StatusOr<int> NicCount(const TransportOptions& options);

  /// What two ends must have in common: "tcp;ofi_rxm", "efa", or "efa-direct", which is another
  /// wire protocol of the same provider.
  std::string protocol() const;
  bool is(std::string_view provider) const { return provider == info->fabric_attr->prov_name; }
  bool uses_sockets() const;
  bool reaches_gpus() const { return (info->caps & FI_HMEM) != 0; }
  /// "tcp on eth0"
  std::string name() const;
  /// The NIC's folder in sysfs.
  std::string device() const;

  const Library* library;
  Info info;
};

}  // namespace expertd::fabric
