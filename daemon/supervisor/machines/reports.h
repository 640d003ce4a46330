// What daemons tell each other of a group, and what a supervisor leaves for its successor.
#pragma once

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

v1::Report MakeReport(GroupState& state, int callee);
/// For a rendezvous, which may have no part in the group.
v1::Report MakeNotice(GroupState& state);
/// For GroupState::Restore().
v1::Report MakeCheckpoint(GroupState& state);

/// Takes in a report, unless that is malformed or outdated.
void Merge(GroupState& state, const v1::Report& report, absl::Time now);

}  // namespace expertd
