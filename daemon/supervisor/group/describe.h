// A group's state, in the admin service's messages.
#pragma once

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// All but what only a rank's own daemon knows.
v1::GroupStatus DescribeGroup(const GroupState& state);
/// All but the group.
v1::WhyResponse ExplainWaits(const GroupState& state, absl::Time now);

}  // namespace expertd
