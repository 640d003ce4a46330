#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "daemon/supervisor/children.h"
#include "daemon/supervisor/membership.h"

namespace expertd {

/// The daemon's groups and their members. It never waits for an engine with its lock held.
class Registry {
 public:
  using IsCancelled = absl::FunctionRef<bool()>;

  explicit Registry(Children& children) : children_(children) {}

  /// Takes a rank, and waits for the rest of the group.
  absl::StatusOr<v1::JoinResponse> Join(const JoinPlan& plan,
                                        const std::shared_ptr<const Connection>& connection,
                                        IsCancelled is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends a membership, and waits for its engine.
  void Leave(Member& member) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends the memberships that were made over `connection`.
  void Disconnect(const Connection& connection) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends all memberships, and refuses new ones.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::StatusOr<std::shared_ptr<Member>> Find(const std::string& session) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  std::vector<std::shared_ptr<Member>> Members() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// In order of name.
  std::vector<v1::GroupStatus> Describe() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // The steps of Join.
  absl::StatusOr<std::shared_ptr<Member>> TakeRank(
      const JoinPlan& plan, const std::shared_ptr<const Connection>& connection,
      absl::Time deadline, IsCancelled is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<v1::JoinResponse> Activate(Member& member, absl::Time deadline,
                                            IsCancelled is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<Roster> AwaitPeers(const Member& member, Fd window, absl::Time deadline,
                                    IsCancelled is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Fails if a join has no reason to go on.
  absl::Status CheckWanted(const Connection& connection, IsCancelled is_cancelled) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// The group of a joining member, unless that has lost its rank or its engine.
  absl::StatusOr<Membership*> GroupOfJoiner(const Member& member, IsCancelled is_cancelled)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitChange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  /// Does nothing to a membership that has ended. `reason` continues "rank 2 ...".
  void End(Member& member, LogLevel level, absl::string_view reason)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnEngineExit(pid_t pid, const std::string& how) ABSL_LOCKS_EXCLUDED(mutex_);
  void RemoveIfFinished(const std::string& group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Children& children_;
  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, Membership> groups_ ABSL_GUARDED_BY(mutex_);
  /// Members that hold a rank.
  std::map<std::string, std::shared_ptr<Member>> by_session_ ABSL_GUARDED_BY(mutex_);
  /// Members whose engine runs, which it may do for a while after they have left.
  std::map<pid_t, std::shared_ptr<Member>> by_engine_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
