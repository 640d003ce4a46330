// A group's state, in the admin service's messages.
#pragma once

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// Leaves out what only a rank's own daemon knows, which Member::Describe() adds.
v1::GroupStatus DescribeGroup(const GroupState& state);
/// Fills in all of the response but its `group` field.
v1::WhyResponse ExplainWaits(const GroupState& state, absl::Time now);

}  // namespace expertd
