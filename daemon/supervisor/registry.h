#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/supervisor/background_tasks.h"
#include "daemon/supervisor/group/group.h"
#include "daemon/supervisor/joining/pending_group.h"
#include "daemon/supervisor/joining/rendezvous.h"

namespace expertd {

/// The daemon's groups and their members, and the watchdog's thread. It never starts a process or
/// waits for an engine or a peer with its lock held. That lock is taken before any group's.
class Registry : public Peers::Host {
 public:
  /// `peers` is null in a daemon without a peer service. `id` is random.
  Registry(const Settings& settings, Children& children, const AdoptionSockets& adoption_sockets,
           Peers* peers, std::string id);
  ~Registry() override;

  /// Takes over the engines of an earlier supervisor, and their groups. Call it first.
  void AdoptEngines() ABSL_LOCKS_EXCLUDED(mutex_);

  /// Takes a rank, and waits for the rest of the group.
  absl::StatusOr<v1::JoinResponse> Join(const JoinPlan& plan,
                                        const std::shared_ptr<const Connection>& connection,
                                        IsCancelled is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends a membership, and waits for its engine to exit.
  void Leave(Member& member) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends the memberships that were made over `connection`.
  void Disconnect(const Connection& connection) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Starts or stops refusing joins. A drain that is `for_good` cannot be cancelled.
  absl::Status Drain(bool drain, bool for_good = false) ABSL_LOCKS_EXCLUDED(mutex_);
  bool draining() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends all memberships, and refuses new ones.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::StatusOr<std::shared_ptr<Member>> Find(const std::string& session) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Finds a group that has formed. One that still waits for its first ranks is an error.
  absl::StatusOr<std::shared_ptr<Group>> FindGroup(const std::string& name) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  std::vector<std::shared_ptr<Member>> Members() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// In order of name.
  std::vector<v1::GroupStatus> Describe() const ABSL_LOCKS_EXCLUDED(mutex_);
  EventLog& events() { return events_; }
  const std::string& node_name() const { return site_.name(); }
  /// Empty without a peer service.
  const std::string& peer_address() const { return site_.address(); }

  // The operator's calls. proto/expertd/v1/admin.proto has their contracts.
  absl::StatusOr<v1::WhyResponse> Why(const std::string& group) const;
  absl::Status SetTimeout(const std::string& group, absl::Duration timeout) const;
  absl::Status Mask(const std::string& group, int rank) const;
  absl::Status Unmask(const std::string& group, int rank) const;

  absl::StatusOr<v1::Table> Enrol(const v1::Enrolment& claim, IsCancelled is_cancelled) override;
  v1::Report Exchange(const v1::Report& report) override;

 private:
  /// This daemon's members of a group that has no table yet.
  struct Forming {
    PendingGroup pending;
    std::map<int, std::shared_ptr<Member>> members;
  };

  /// One call of Join.
  struct Joiner {
    const JoinPlan& plan;
    const std::shared_ptr<const Connection>& connection;
    absl::Time deadline;
    IsCancelled is_cancelled;
  };

  // The steps of Join, in registry_join.cc.
  absl::StatusOr<std::shared_ptr<Member>> TakeRank(const Joiner& joiner)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// UNAVAILABLE (retry) if the pending group conflicts with the joiner, but is losing a member.
  absl::Status CheckForming(const Joiner& joiner) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<v1::JoinResponse> Activate(Joiner joiner, Member& member)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<std::shared_ptr<Group>> AwaitTable(const Joiner& joiner, Member& member,
                                                    const v1::Enrolment& claim)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Waits for the group to form here. Returns null if the claim must go to the rendezvous.
  absl::StatusOr<std::shared_ptr<Group>> AwaitRanks(const Joiner& joiner, Member& member,
                                                    const v1::Enrolment& claim)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// As CheckWanted(), and also fails if the member is cancelled, its engine has ended, or the
  /// daemon drains.
  absl::Status CheckAlive(const Joiner& joiner, const Member& member) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Creates the group of `table`, and moves the pending members that fit into it.
  absl::Status Create(const v1::Table& table) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::Enrolment ClaimOf(const Joiner& joiner) const;
  /// Fails if the join is cancelled, or if its connection or the registry has closed.
  absl::Status CheckWanted(const Joiner& joiner) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  /// Null unless the member is attached to a group.
  std::shared_ptr<Group> GroupOf(const Member& member) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Does nothing to a membership that has ended. `reason` continues "rank 2 ...".
  void End(Member& member, v1::Absence absence, const std::string& reason)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnEngineExit(Member& member, pid_t pid, const std::string& how) ABSL_LOCKS_EXCLUDED(mutex_);
  void RemoveFinished() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Watch() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Waits for `pause`, or while there is nothing to watch. Returns the groups, or nullopt to stop.
  std::optional<std::vector<std::shared_ptr<Group>>> AwaitTick(absl::Duration pause)
      ABSL_LOCKS_EXCLUDED(mutex_);

  const EngineHost host_;
  Peers* const peers_;
  v1::Site site_;
  Rendezvous rendezvous_;
  EventLog events_;

  mutable absl::Mutex mutex_;
  Condition changed_;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool destroyed_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, Forming> forming_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<Group>> groups_ ABSL_GUARDED_BY(mutex_);
  /// Members that hold a rank.
  std::map<std::string, std::shared_ptr<Member>> by_session_ ABSL_GUARDED_BY(mutex_);

  BackgroundTasks background_;
  std::thread watchdog_;
};

}  // namespace expertd
