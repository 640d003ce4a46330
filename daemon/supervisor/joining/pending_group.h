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

/// The claims to the ranks of a group that is still forming. A rank that is given up can be claimed
/// again. It is not thread-safe.
class PendingGroup {
 public:
  explicit PendingGroup(JoinPlan founder)
      : terms_(std::move(founder)), ranks_(terms_.layout.ranks) {}

  /// Adds a claim, whose join has `plan`. It is `ready` once its engine has opened the device. A
  /// refusal is remembered, for TimeoutError() to cite.
  absl::Status Add(const JoinPlan& plan, const v1::Enrolment& claim, bool ready);
  /// Why Add() would refuse a claim.
  absl::Status FindConflict(const JoinPlan& plan, const v1::Enrolment& claim) const;
  void SetReady(const v1::Enrolment& claim);
  /// `reason` continues "rank 2 came but ...".
  void Remove(int rank, absl::string_view reason);
  /// Call it after a failed Seal(). No present claim becomes ready again, so a rank that rejoins at
  /// once waits for the others to rejoin too.
  void RefuseAll(const absl::Status& reason);

  const JoinPlan& terms() const { return terms_; }
  /// Null for a rank that is free.
  const v1::Enrolment* claim(int rank) const;
  /// The error that RefuseAll() has given the rank's present claim, or OK.
  const absl::Status& refusal(int rank) const { return ranks_[rank].refusal; }
  int claims() const { return claims_; }
  /// Whether all initial ranks are claimed, and whether all are ready too.
  bool full() const;
  bool complete() const;

  /// Makes the group's table. Needs complete(), and fails if the ranks cannot form a group.
  absl::StatusOr<v1::Table> Seal() const;
  /// The error for a rank that has waited for the rest in vain.
  absl::Status TimeoutError(const JoinPlan& plan) const;

 private:
  struct RankClaim {
    std::optional<JoinPlan> plan;
    v1::Enrolment claim;
    bool ready = false;
    /// Why the rank's last worker withdrew.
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
