#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "daemon/supervisor/joining/join_plan.h"
#include "expertd/v1/peer.pb.h"

namespace expertd {

/// Fails if the claim may not take a rank in a group of the user `owner`.
absl::Status CheckUser(uint32_t owner, const v1::Enrolment& claim);

/// Who claims each rank of a group that forms. A rank that is given up can be claimed again. It is
/// not thread-safe.
class PendingGroup {
 public:
  explicit PendingGroup(JoinPlan founder)
      : terms_(std::move(founder)), ranks_(terms_.layout.ranks) {}

  /// A refusal is remembered for the timeout of those who wait. A claim is `ready` once its engine
  /// has opened its device. `plan` is that of the claim's join.
  absl::Status Add(const JoinPlan& plan, const v1::Enrolment& claim, bool ready);
  /// Why Add() would refuse a claim.
  absl::Status FindConflict(const JoinPlan& plan, const v1::Enrolment& claim) const;
  void SetReady(const v1::Enrolment& claim);
  /// `reason` continues "rank 2 came but ...".
  void Remove(int rank, absl::string_view reason);
  /// Follows a Seal() that has failed. No present claim becomes ready again, so a rank that comes
  /// back at once waits for the others to do the same.
  void RefuseAll(const absl::Status& reason);

  const JoinPlan& terms() const { return terms_; }
  /// Null for a rank that is free.
  const v1::Enrolment* claim(int rank) const;
  /// What RefuseAll() has given the rank's present claim, if anything.
  const absl::Status& refusal(int rank) const { return ranks_[rank].refusal; }
  int claims() const { return claims_; }
  /// These two count only the ranks with which the group starts.
  bool full() const;
  bool complete() const;

  /// Needs complete(). Fails if its ranks cannot be a group.
  absl::StatusOr<v1::Table> Seal() const;
  /// The error for a rank that has waited for the rest in vain.
  absl::Status TimeoutError(const JoinPlan& plan) const;

 private:
  struct RankClaim {
    std::optional<JoinPlan> plan;
    v1::Enrolment claim;
    bool ready = false;
    /// Why the last worker went.
    std::string withdrawal;
    absl::Status refusal;
  };

  std::span<const RankClaim> founders() const;

  const JoinPlan terms_;
  std::vector<RankClaim> ranks_;
  int claims_ = 0;
  absl::Status last_refusal_;
};

}  // namespace expertd
