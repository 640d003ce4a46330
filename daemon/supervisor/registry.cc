#include "daemon/supervisor/registry.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace expertd {
namespace {

/// gRPC's synchronous API tells of a cancellation only when asked, so a waiting join asks this
/// often.
constexpr absl::Duration kCancelCheck = absl::Milliseconds(25);

absl::Status Stopping() { return absl::UnavailableError("the daemon is stopping"); }

std::string WithdrawalReason(const absl::Status& status) {
  if (absl::IsDeadlineExceeded(status)) return "timed out";
  if (absl::IsCancelled(status)) return "cancelled its join";
  return absl::StrCat("failed to join: ", status.message());
}

}  // namespace

absl::StatusOr<v1::JoinResponse> Registry::Join(const JoinPlan& plan,
                                                const std::shared_ptr<const Connection>& connection,
                                                IsCancelled is_cancelled) {
  const absl::Time deadline = absl::Now() + plan.timeout();
  EXPERTD_ASSIGN_OR_RETURN(const auto member, TakeRank(plan, connection, deadline, is_cancelled));
  absl::StatusOr<v1::JoinResponse> response = Activate(*member, deadline, is_cancelled);
  if (!response.ok()) {
    const absl::MutexLock lock(&mutex_);
    End(*member, LogLevel::kDebug, WithdrawalReason(response.status()));
  }
  return response;
}

absl::StatusOr<std::shared_ptr<Member>> Registry::TakeRank(
    const JoinPlan& plan, const std::shared_ptr<const Connection>& connection, absl::Time deadline,
    IsCancelled is_cancelled) {
  const std::string& name = plan.request.group();
  const absl::MutexLock lock(&mutex_);
  for (;; AwaitChange()) {
    EXPERTD_RETURN_IF_ERROR(CheckWanted(*connection, is_cancelled));
    const auto group = groups_.find(name);
    if (group == groups_.end()) break;
    if (!group->second.dissolving()) {
      EXPERTD_RETURN_IF_ERROR(group->second.CheckNewcomer(plan, connection->peer.pid));
      break;
    }
    if (absl::Now() >= deadline) {
      return absl::DeadlineExceededError(
          absl::StrFormat("the join of rank %d of group %s timed out after %s: %s of the earlier "
                          "group of that name "
                          "did not leave",
                          plan.rank(), Quoted(name), absl::FormatDuration(plan.timeout()),
                          group->second.NameRemaining()));
    }
  }
  EXPERTD_ASSIGN_OR_RETURN(
      auto member, Member::Create(plan, connection, children_,
                                  [this](pid_t pid, const auto& how) { OnEngineExit(pid, how); }));
  groups_.try_emplace(name, plan).first->second.Add(member);
  by_session_[member->session()] = member;
  by_engine_[member->engine_pid()] = member;
  return member;
}

absl::StatusOr<v1::JoinResponse> Registry::Activate(Member& member, absl::Time deadline,
                                                    IsCancelled is_cancelled) {
  EXPERTD_ASSIGN_OR_RETURN(Fd window, member.OpenWindow());
  EXPERTD_ASSIGN_OR_RETURN(const Roster roster,
                           AwaitPeers(member, std::move(window), deadline, is_cancelled));
  EXPERTD_ASSIGN_OR_RETURN(v1::JoinResponse response, member.Enter(roster));

  const absl::MutexLock lock(&mutex_);
  EXPERTD_ASSIGN_OR_RETURN(Membership* const group, GroupOfJoiner(member, is_cancelled));
  group->SetActive(member.plan().rank());
  Log(LogLevel::kInfo, absl::StrFormat("%s joined: worker pid %d, engine pid %d", member.name(),
                                       member.connection().peer.pid, member.engine_pid()));
  return response;
}

absl::StatusOr<Roster> Registry::AwaitPeers(const Member& member, Fd window, absl::Time deadline,
                                            IsCancelled is_cancelled) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_ASSIGN_OR_RETURN(Membership * group, GroupOfJoiner(member, is_cancelled));
  group->SetWindow(member.plan().rank(), std::move(window));
  changed_.SignalAll();
  while (!group->complete()) {
    // The deadline is for workers to come. An engine that is starting has a limit of its own.
    if (!group->full() && absl::Now() >= deadline) return group->TimeoutError(member);
    AwaitChange();
    EXPERTD_ASSIGN_OR_RETURN(group, GroupOfJoiner(member, is_cancelled));
  }
  return group->roster();
}

absl::Status Registry::CheckWanted(const Connection& connection, IsCancelled is_cancelled) const {
  if (closed_) return Stopping();
  if (connection.closed || is_cancelled()) return absl::CancelledError("the join was cancelled");
  return absl::OkStatus();
}

absl::StatusOr<Membership*> Registry::GroupOfJoiner(const Member& member,
                                                    IsCancelled is_cancelled) {
  // Until Join returns nobody knows the session, so a join that is wanted still holds its rank.
  EXPERTD_RETURN_IF_ERROR(CheckWanted(member.connection(), is_cancelled));
  if (member.engine_exited()) {
    return absl::UnavailableError(absl::StrCat("the engine of ", member.name(), " has ended"));
  }
  return &groups_.at(member.plan().request.group());
}

void Registry::AwaitChange() { changed_.WaitWithTimeout(&mutex_, kCancelCheck); }

void Registry::Leave(Member& member) {
  {
    const absl::MutexLock lock(&mutex_);
    End(member, LogLevel::kInfo, "left");
  }
  member.AwaitEngineExit();
  // Once the lock is free, the exit has been dealt with in full, and the group may be gone.
  const absl::MutexLock lock(&mutex_);
}

void Registry::Disconnect(const Connection& connection) {
  const absl::MutexLock lock(&mutex_);
  for (auto next = by_session_.begin(); next != by_session_.end();) {
    const std::shared_ptr<Member> member = (next++)->second;
    if (&member->connection() == &connection) {
      End(*member, LogLevel::kWarning, "closed its connection without leaving");
    }
  }
}

void Registry::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  // All learn the true reason before any can see a peer go.
  for (const auto& [session, member] : by_session_) member->page().SetAbort(Abort::kCancelled);
  while (!by_session_.empty()) {
    const std::shared_ptr<Member> member = by_session_.begin()->second;
    End(*member, LogLevel::kWarning, "was cancelled, as the daemon is stopping");
  }
  changed_.SignalAll();
}

absl::StatusOr<std::shared_ptr<Member>> Registry::Find(const std::string& session) const {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = by_session_.find(session); found != by_session_.end())
    return found->second;
  if (closed_) return Stopping();
  return absl::UnauthenticatedError(
      "`session` is unknown: it is not from Join, or its rank has left, or the connection that "
      "joined has closed");
}

std::vector<std::shared_ptr<Member>> Registry::Members() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<std::shared_ptr<Member>> members;
  members.reserve(by_session_.size());
  for (const auto& [session, member] : by_session_) members.push_back(member);
  return members;
}

std::vector<v1::GroupStatus> Registry::Describe() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<v1::GroupStatus> groups;
  groups.reserve(groups_.size());
  for (const auto& [name, group] : groups_) groups.push_back(group.Describe());
  return groups;
}

void Registry::End(Member& member, LogLevel level, absl::string_view reason) {
  if (by_session_.erase(member.session()) == 0) return;
  Log(level,
      absl::StrFormat("%s (pid %d) %s", member.name(), member.connection().peer.pid, reason));
  member.Dismiss();
  const std::string& group = member.plan().request.group();
  groups_.at(group).Remove(member.plan().rank(), reason);
  RemoveIfFinished(group);
}

void Registry::OnEngineExit(pid_t pid, const std::string& how) {
  const absl::MutexLock lock(&mutex_);
  const std::shared_ptr<Member> member = std::move(by_engine_.extract(pid).mapped());
  const bool expected = !by_session_.contains(member->session());
  Log(expected ? LogLevel::kDebug : LogLevel::kError,
      absl::StrFormat("the engine of %s (pid %d) %s", member->name(), pid, how));
  member->OnEngineExit();
  const std::string& group = member->plan().request.group();
  if (!expected) groups_.at(group).LoseEngine(member->plan().rank());
  RemoveIfFinished(group);
}

void Registry::RemoveIfFinished(const std::string& group) {
  const auto found = groups_.find(group);
  if (found != groups_.end() && found->second.finished()) groups_.erase(found);
  changed_.SignalAll();
}

}  // namespace expertd
