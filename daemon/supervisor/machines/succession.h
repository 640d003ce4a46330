// Whether a daemon that has no part in a group may take the place of one that has.
#pragma once

#include <string>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

enum class Succession {
  /// The site has no worker left, or is lost.
  kFree,
  /// The claimant has been given the site, and has yet to speak for it.
  kGranted,
  /// The claim may be the first news that the site is lost, so only a later report refutes it.
  kUnconfirmed,
  kHeld,
};

/// For a claim of `daemon` to `site`, which came at `since`.
Succession JudgeClaim(const GroupState& state, int site, const std::string& daemon,
                      absl::Time since, absl::Time now);

}  // namespace expertd
