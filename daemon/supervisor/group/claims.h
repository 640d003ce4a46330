// Whether a worker may take a rank in a group that has a table, and the errors if it may not.
#pragma once

#include <string>

#include "daemon/supervisor/group/local_ranks.h"

namespace expertd {

/// Fails unless the claim has the group's terms and user. `plan` is that of its join.
absl::Status CheckTerms(const GroupState& state, const JoinPlan& plan, const v1::Enrolment& claim);

/// As CheckTerms(), for a claim with which another daemon would take over the rank's whole site.
absl::Status CheckSuccessor(const GroupState& state, const JoinPlan& plan,
                            const v1::Enrolment& claim);

/// The error for a claim that cannot be granted now, citing `obstacle` unless that is OK. It is
/// UNAVAILABLE (retry) if the rank may become free, or the group may end and free its name.
absl::Status Refusal(const GroupState& state, const LocalRanks& local_ranks, int rank,
                     const std::string& claimant, const absl::Status& obstacle);

/// OK if a worker of this daemon may replace another now, or else its Refusal().
absl::Status CheckReplacement(const GroupState& state, const LocalRanks& local_ranks,
                              const JoinPlan& plan, const v1::Enrolment& claim);

}  // namespace expertd
