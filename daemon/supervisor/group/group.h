#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "daemon/peer/peers.h"
#include "daemon/supervisor/group/chronicle.h"
#include "daemon/supervisor/group/local_ranks.h"

namespace expertd {

/// Drives a GroupMachine: feeds it the time, the boards and the peers' reports, and carries out its
/// actions. It is thread-safe. Under its lock it only writes to memory and queues. Engine tasks run
/// without the lock, on the thread of the worker's call.
class Group : public std::enable_shared_from_this<Group> {
 public:
  /// `peers` may be null if the table has one site.
  Group(v1::Table table, int site, Peers* peers, CheckpointFile checkpoint_file, EventLog& events);

  const std::string& id() const { return id_; }
  bool spans() const { return spans_; }

  // Members come and go.

  /// Gives this site's ranks to the members whose claims fit the table. Returns those ranks.
  std::vector<int> Create(const std::map<int, std::shared_ptr<Member>>& members,
                          const std::map<int, v1::Enrolment>& claims) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Goes on where an earlier supervisor has stopped.
  void Restore(const wire::SavedGroup& saved, std::vector<Member::Adopted> adopted)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// As CheckReplacement().
  absl::Status CheckNewcomer(const JoinPlan& plan, const v1::Enrolment& claim) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  void AttachNewcomer(const std::shared_ptr<Member>& member) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Handles a claim from a daemon outside the group, which may take over a lost or deserted site.
  /// The claim came at `since`.
  absl::StatusOr<v1::Table> CedeSite(const JoinPlan& plan, const v1::Enrolment& claim,
                                     absl::Time since) ABSL_LOCKS_EXCLUDED(mutex_);
  bool Holds(const Member& member) const ABSL_LOCKS_EXCLUDED(mutex_);
  /// Waits for a cancelled member's sends to arrive, tells its peers, and dismisses its engine. It
  /// blocks only if the group spans nodes.
  void Retire(Member& member, v1::Absence absence, const std::string& reason)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Tells the member's peers that its engine has ended. Returns whether to start another at once.
  bool LoseEngine(const Member& member) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Revive(Member& member) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Whether the group has ended, and all its local workers and engines are gone.
  bool Finished() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Joins and resets.

  /// Completes the join of an attached member. ABORTED if the member waited to replace a worker,
  /// and the group ended meanwhile.
  absl::StatusOr<v1::JoinResponse> Enter(Member& member, const std::string& device,
                                         absl::Time deadline, IsCancelled is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<v1::ResetResponse> Reset(Member& member, const v1::ResetRequest& request,
                                          IsCancelled is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  /// The windows of the current epoch if the member is running, and otherwise the node's newest.
  NodeWindows WindowsFor(const Member& member) const ABSL_LOCKS_EXCLUDED(mutex_);

  // Time, peers and operators.

  /// Returns how long to wait before the next Tick().
  absl::Duration Tick() ABSL_LOCKS_EXCLUDED(mutex_);
  v1::Report Exchange(const v1::Report& report) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Masks `rank` at the request of rank `by`.
  absl::Status Mask(int rank, int by) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Sets or lifts the operator's mask.
  absl::Status Bar(int rank, bool barred) ABSL_LOCKS_EXCLUDED(mutex_);
  void SetTimeout(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mutex_);
  v1::GroupStatus Describe() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Explains the group's waits, after asking all sites for fresh reports.
  v1::WhyResponse Why() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  /// The call of a worker that is in a join or a reset.
  struct Caller {
    Member& member;
    Meeting::Terms terms;
    IsCancelled is_cancelled;
  };

  const GroupState& state() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return machine_.state(); }
  /// Samples the boards before the machine gets an event, and returns the time.
  absl::Time Observe() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(Actions actions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::Board& order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::Save& save) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::Notify& notify) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::Finish& finish) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::Log& line) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitChange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Waits briefly for the daemon of a newly accused rank to confirm that the rank is out.
  void AwaitGone(int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  /// Has the engine create or reuse the rank's window. A founder then waits for its node's others.
  absl::Status CreateWindows(const Caller& caller, const std::string& device, bool stands_by)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Gives the engine the windows that its node has now. With `alone` it gets only its own.
  absl::Status MapWindows(Member& member, bool alone = false) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Starts the engine in an epoch of its own, in which all other ranks are absent.
  absl::Status StandBy(Member& member) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Runs the tasks of the member's meeting until that ends.
  absl::Status Attend(const Caller& caller) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<std::string> RunTask(Member& member, action::Task task)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status CheckWanted(const Caller& caller) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::GroupStatus DescribeLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string id_;
  const bool spans_;
  Peers* const peers_;
  const CheckpointFile file_;

  mutable absl::Mutex mutex_;
  Condition changed_;
  GroupMachine machine_ ABSL_GUARDED_BY(mutex_);
  LocalRanks local_ranks_ ABSL_GUARDED_BY(mutex_);
  Chronicle chronicle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
