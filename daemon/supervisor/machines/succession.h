// Whether a daemon outside a group may take over a site from the daemon that holds it.
#pragma once

#include <string>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

enum class Succession {
  /// The site has no worker left, or is lost.
  kFree,
  /// The claimant has been given the site, and has not reported yet.
  kGranted,
  /// The site seems held, but has not reported since the claim came, so it may be lost.
  kUnconfirmed,
  kHeld,
};

/// For a claim of `daemon` to `site`, which came at `since`.
Succession JudgeClaim(const GroupState& state, int site, const std::string& daemon,
                      absl::Time since, absl::Time now);

}  // namespace expertd
