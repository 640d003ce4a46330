#pragma once

#include "daemon/transport/fabric/library.h"
#include "daemon/transport/transport.h"

namespace expertd::fabric {

/// A provider, on one NIC or interface.
struct Provider {
  /// EFA or CXI on the NIC nearest the GPU, else `tcp` on the interface that has the address
  /// `host`, unless the options say otherwise. `turn` is as for NearestNic(), and `others`
  /// as for OwnAddress().
  static absl::StatusOr<Provider> Choose(const TransportOptions& options, const NicAccess& access,
                                         const std::string& host, int turn,
                                         std::span<const std::string> others = {});

  /// "tcp on eth0"
  std::string name() const;
  /// The NIC's folder in sysfs.
  std::string device() const;

  const Library* library;
  Info info;
};

}  // namespace expertd::fabric
