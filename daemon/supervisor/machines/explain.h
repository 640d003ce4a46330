// A group's state, in words for people.
#pragma once

#include <span>
#include <string>

#include "daemon/supervisor/machines/group_state.h"
#include "daemon/supervisor/machines/names.h"

namespace expertd {

/// Text from a library or a peer, made fit for a message's string and for a board.
std::string Printable(absl::string_view text);

/// What it means for the group that a kernel of `rank` has failed with `fault`.
v1::Finding FindingOfFailure(const GroupState& state, int rank, const Fault& fault);
std::string ExplainFinding(const GroupState& state, const v1::Finding& finding);
/// As in "it may be held up by rank 3 (pid 811), whose worker is stopped".
std::string ExplainHoldUp(const GroupState& state, int culprit);
/// Makes it a finding against a rank that `culprit` may hold up.
void MarkBystander(const GroupState& state, int culprit, v1::Finding& finding);
/// Why a rank takes no part.
std::string ExplainAbsence(const GroupState& state, int rank);

/// The error of `rank`, whose meeting has lost `other`.
absl::Status FailedMeeting(const GroupState& state, Purpose purpose, int rank, int other);
/// The error of `rank`, whose meeting cannot wait for `late` ranks. `what` continues "has not ...".
absl::Status LateForMeeting(const GroupState& state, Purpose purpose, int rank,
                            absl::Duration timeout, std::span<const int> late, const char* what);
absl::Status GroupHasEnded(const GroupState& state, int rank);

}  // namespace expertd
