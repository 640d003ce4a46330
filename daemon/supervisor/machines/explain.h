// A group's state, in words for people and in the admin service's messages.
#pragma once

#include <string>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// Text from a library or a peer, made fit for a message's string and for a board.
std::string Printable(absl::string_view text);

/// What it means for the group that a kernel of `rank` has failed with `fault`.
v1::Finding FindingOfFailure(const GroupState& state, int rank, const Fault& fault);
std::string ExplainFinding(const GroupState& state, const v1::Finding& finding);
/// Why a rank takes no part.
std::string ExplainAbsence(const GroupState& state, int rank);
/// The error of the `call` of `rank`, whose meeting has lost `other`.
absl::Status FailedMeeting(const GroupState& state, const char* call, int rank, int other);

/// All but what only a rank's own daemon knows.
v1::GroupStatus DescribeGroup(const GroupState& state);
/// All but the group.
v1::WhyResponse ExplainWaits(const GroupState& state);

}  // namespace expertd
