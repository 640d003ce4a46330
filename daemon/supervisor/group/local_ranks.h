#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/supervisor/engines/member.h"
#include "daemon/supervisor/group/pulse_watch.h"
#include "daemon/supervisor/machines/group_machine.h"

namespace expertd {

/// What one of this site's ranks has outside the state machines.
struct LocalRank {
  /// The most recent worker on this rank. It is kept after it leaves, and is replaced only once it
  /// can no longer write to a window.
  std::shared_ptr<Member> member;
  /// The window outlives the member, since peers still map it and a replacement may take it.
  std::shared_ptr<const Fd> window;
  /// Higher for each new window of the rank, and 0 without any.
  uint64_t window_id = 0;
  std::string device;
  /// The windows with which the engine began its epoch. The worker must map the same ones.
  NodeWindows mapped;

  /// Whether a Join or Reset call is in progress. Its thread consumes `task` and `outcome`.
  bool busy = false;
  std::optional<action::Task> task;
  std::optional<absl::Status> outcome;

  absl::Time engine_looked_at = absl::InfinitePast();
  bool engine_stopped = false;
  PulseWatch pulse;
};

/// This site's ranks of a group. It reads and writes their boards, and is not thread-safe.
class LocalRanks {
 public:
  explicit LocalRanks(const GroupState& state);

  LocalRank& at(int rank) { return local_ranks_.at(rank); }
  const LocalRank& at(int rank) const { return local_ranks_.at(rank); }
  auto begin() const { return local_ranks_.begin(); }
  auto end() const { return local_ranks_.end(); }
  /// Null for another site's rank, or one that has had no worker.
  const Member* MemberOf(int rank) const;
  bool Holds(const Member& member) const { return MemberOf(member.rank()) == &member; }

  /// Gives a rank to a member that is in its join.
  void Take(const std::shared_ptr<Member>& member);
  void Adopt(Member::Adopted adopted);
  /// The windows of the rank's node. With `alone`, the other ranks' windows are left out.
  NodeWindows WindowsBeside(const GroupState& state, int rank, bool alone = false) const;

  /// Tells the machine what boards and engines say now.
  void Sample(GroupMachine& machine, absl::Time now);
  void Write(const action::Board& order) const;

 private:
  std::map<int, LocalRank> local_ranks_;
};

}  // namespace expertd
