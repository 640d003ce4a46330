// When a group's next epoch begins, and who takes part.
#pragma once

#include <optional>
#include <vector>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// The epoch of a rank that stands by. It has the number 0, and all other ranks are absent.
v1::Epoch EpochAlone(const GroupState& state, int rank);

/// The ranks for which the next epoch has to wait.
std::vector<int> RanksAwaited(const GroupState& state);

/// The next epoch, if the time has come and it is for this site to begin it.
std::optional<v1::Epoch> DueEpoch(const GroupState& state);

}  // namespace expertd
