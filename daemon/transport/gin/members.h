// What ranks tell one another.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "daemon/transport/gin/library.h"

namespace expertd::gin {

std::string AddressFor(const ncclUniqueId& id);

/// The ranks that have an endpoint address, which are the communicator's members.
struct Members {
  std::vector<int> ranks;
  std::vector<ncclUniqueId> ids;

  static absl::StatusOr<Members> From(std::span<const std::string> endpoint_addresses);
};

}  // namespace expertd::gin
