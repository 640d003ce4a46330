// What ranks tell one another.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "daemon/transport/gin/library.h"

namespace expertd::gin {

std::string CardFor(const ncclUniqueId& id);

/// The ranks that have a card, which are the communicator's members.
struct Members {
  std::vector<int> ranks;
  std::vector<ncclUniqueId> ids;

  static absl::StatusOr<Members> From(std::span<const std::string> cards);
};

}  // namespace expertd::gin
