// A group's state, in words for people.
#pragma once

#include <span>
#include <string>

#include "daemon/supervisor/machines/group_state.h"
#include "daemon/supervisor/machines/names.h"

namespace expertd {

/// Cuts text from a library or a peer to a board's size, and replaces unprintable bytes.
std::string Printable(absl::string_view text);

/// Turns the `fault` with which a kernel of `rank` has failed into a finding for the group.
v1::Finding FindingOfFailure(const GroupState& state, int rank, const Fault& fault);
std::string ExplainFinding(const GroupState& state, const v1::Finding& finding);
/// As in "it may be held up by rank 3 (pid 811), whose worker is stopped".
std::string ExplainHoldUp(const GroupState& state, int culprit);
/// Marks the finding's rank as a bystander: late only because `culprit` may be blocking it.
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
