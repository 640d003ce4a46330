#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/supervisor/member.h"

namespace expertd {

/// Who holds each rank of one group. While it forms, a rank that is given up can be taken again.
/// Once every rank has a window it is complete, and from then on its members can only go. It is not
/// thread-safe.
class Membership {
 public:
  explicit Membership(JoinPlan founder);

  /// Whether the worker `pid` may take the rank of `plan`. A refusal is remembered for the timeout
  /// of those who wait.
  absl::Status CheckNewcomer(const JoinPlan& plan, pid_t pid);
  void Add(std::shared_ptr<Member> member);
  /// The last window completes the group.
  void SetWindow(int rank, Fd window);
  void SetActive(int rank) { seats_[rank].state = v1::RANK_STATE_ACTIVE; }

  /// Notes that the worker has gone for the given reason, and tells its peers.
  void Remove(int rank, absl::string_view reason);
  /// Notes that the engine of a member has ended, and tells its peers.
  void LoseEngine(int rank);

  bool complete() const { return complete_; }
  /// Whether every rank has a worker, with a window or not.
  bool full() const;
  /// Whether a member of the complete group has gone, so that its name will be free again.
  bool dissolving() const;
  /// Whether it has no worker, and holds no engine's memory.
  bool finished() const;

  /// Needs a complete group.
  Roster roster() const;
  /// The error for a member that has waited for the rest in vain.
  absl::Status TimeoutError(const Member& member) const;
  /// The members that keep a complete group from being finished, as in "rank 1 (pid 811)".
  std::string NameRemaining() const;
  v1::GroupStatus Describe() const;

 private:
  struct Seat {
    v1::RankState state = v1::RANK_STATE_MISSING;
    std::shared_ptr<Member> member;
    std::shared_ptr<const Fd> window;
    /// Why the last worker went before the group was complete.
    std::string withdrawal;

    bool vacated() const {
      return member == nullptr || (state == v1::RANK_STATE_LEFT && member->engine_exited());
    }
  };

  absl::Status FindConflict(const JoinPlan& plan, pid_t pid) const;
  void TellPeersGone(int rank);

  /// What all ranks agree on.
  const JoinPlan terms_;
  std::vector<Seat> seats_;
  bool complete_ = false;
  absl::Status last_refusal_;
};

}  // namespace expertd
