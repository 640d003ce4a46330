// When a group's next epoch begins, and who takes part.
#pragma once

#include <optional>
#include <vector>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// The ranks for which the next epoch has to wait.
std::vector<int> RanksAwaited(const GroupState& state);

/// The next epoch, if the time has come and it is for this site to begin it.
std::optional<v1::Epoch> DueEpoch(const GroupState& state);

}  // namespace expertd
