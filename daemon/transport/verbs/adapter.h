#pragma once

#include "daemon/transport/verbs/library.h"
#include "daemon/transport/verbs/ports.h"

namespace expertd::verbs {

/// An open NIC with a protection domain. It outlives all that is made from it.
struct Adapter {
  /// One for each route that ChooseRoutes() takes among this machine's ports.
  static absl::StatusOr<std::vector<Adapter>> Open(const TransportOptions& options,
                                                   const Whereabouts& whereabouts);

  /// The NIC's errors and recoveries since the last call. It never blocks.
  std::vector<std::string> TakeEvents() const;

  const Library* library;
  Route route;
  ibv_device_attr limits;
  Owned<ibv_context> context;
  Owned<ibv_pd> domain;
};

}  // namespace expertd::verbs
