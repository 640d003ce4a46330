// How a worker gets from its request to a group: one that forms here or at a rendezvous, or one
// that runs and has lost a worker.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "daemon/supervisor/machines/names.h"
#include "daemon/supervisor/registry.h"

namespace expertd {
namespace {

/// Validates a table from a rendezvous, and returns the index of `daemon`'s site.
absl::StatusOr<int> CheckTable(const v1::Table& table, const std::string& daemon) {
  const int ranks = table.terms().ranks();
  const auto own = std::ranges::find(table.sites(), daemon, &v1::Site::daemon);
  const auto is_site = [&](int site) { return InRange(site, table.sites_size()); };
  const auto reachable = [&](const v1::Site& site) {
    return table.sites_size() == 1 || site.unclaimed() || ParseAddress("", site.address(), 1).ok();
  };
  if (SettleJoin(table.terms()).ok() && own != table.sites().end() &&
      table.site_of_size() == ranks && table.pids_size() == ranks &&
      std::ranges::all_of(table.site_of(), is_site) &&
      std::ranges::all_of(table.sites(), reachable)) {
    return static_cast<int>(own - table.sites().begin());
  }
  return absl::InternalError("the rendezvous has sent a table that makes no sense");
}

}  // namespace

absl::StatusOr<v1::JoinResponse> Registry::Join(const JoinPlan& plan,
                                                const std::shared_ptr<const Connection>& connection,
                                                IsCancelled is_cancelled) {
  const Joiner joiner{plan, connection, SteadyNow() + plan.timeout(), is_cancelled};
  for (;;) {
    EXPERTD_ASSIGN_OR_RETURN(const auto member, TakeRank(joiner));
    absl::StatusOr<v1::JoinResponse> response = Activate(joiner, *member);
    if (response.ok()) {
      Log(LogLevel::kInfo,
          absl::StrFormat("%s joined: worker pid %d, engine pid %d", member->name(),
                          connection->peer.pid, member->engine_pid()),
          {{"group", member->plan().request.group()},
           {"rank", member->rank()},
           {"event", "joined"}});
      return response;
    }
    const absl::MutexLock lock(&mutex_);
    End(*member, v1::ABSENCE_WITHDRAWN, WithdrawalReason(response.status()));
    if (absl::IsCancelled(response.status())) EXPERTD_RETURN_IF_ERROR(CheckWanted(joiner));
    // ABORTED means that the group has ended, or has formed without this member. Try again.
    if (!absl::IsAborted(response.status())) return response;
  }
}

absl::StatusOr<std::shared_ptr<Member>> Registry::TakeRank(const Joiner& joiner) {
  const JoinPlan& plan = joiner.plan;
  const std::string& name = plan.request.group();
  const absl::MutexLock lock(&mutex_);
  for (;; changed_.WaitFor(mutex_, kCancelCheck)) {
    EXPERTD_RETURN_IF_ERROR(CheckWanted(joiner));
    EXPERTD_RETURN_IF_ERROR(CheckOpen());
    RemoveFinished();
    const auto running = groups_.find(name);
    absl::Status status = running == groups_.end()
                              ? CheckForming(joiner)
                              : running->second->CheckNewcomer(plan, ClaimOf(joiner));
    if (status.ok()) {
      if (running == groups_.end()) break;
      EXPERTD_ASSIGN_OR_RETURN(auto member, Member::Create(plan, joiner.connection, host_));
      running->second->AttachNewcomer(member);
      return by_session_[member->session()] = member;
    }
    if (!absl::IsUnavailable(status)) return status;
    if (SteadyNow() >= joiner.deadline)
      return TimedOut(Purpose::kJoin, plan.rank(), name, plan.timeout(), status.message());
  }

  Forming& forming = forming_.try_emplace(name, Forming{PendingGroup(plan)}).first->second;
  changed_.SignalAll();  // The watchdog sleeps while there is no group.
  EXPERTD_RETURN_IF_ERROR(forming.pending.Add(plan, ClaimOf(joiner), /*ready=*/false));
  absl::StatusOr<std::shared_ptr<Member>> member = Member::Create(plan, joiner.connection, host_);
  if (member.ok())
    return by_session_[(*member)->session()] = forming.members[plan.rank()] = *member;
  forming.pending.Remove(plan.rank(), WithdrawalReason(member.status()));
  if (forming.members.empty()) forming_.erase(name);
  return member;
}

absl::Status Registry::CheckForming(const Joiner& joiner) const {
  const auto found = forming_.find(joiner.plan.request.group());
  if (found == forming_.end()) return absl::OkStatus();
  const auto& [pending, members] = found->second;
  const absl::Status conflict = pending.FindConflict(joiner.plan, ClaimOf(joiner));
  const auto departing = [](const auto& member) { return member.second->Departing(); };
  if (conflict.ok() || std::ranges::none_of(members, departing)) return absl::OkStatus();
  return absl::UnavailableError(conflict.message());
}

absl::StatusOr<v1::JoinResponse> Registry::Activate(Joiner joiner, Member& member) {
  const absl::Time start = SteadyNow();
  EXPERTD_ASSIGN_OR_RETURN(const wire::Opened opened, member.Open());
  // The rendezvous hears of a worker only once its engine has started. So extend the deadline by
  // this engine's start time, and by as much again for the other ranks' engines.
  if (!joiner.plan.request.rendezvous().empty()) joiner.deadline += 2 * (SteadyNow() - start);
  v1::Enrolment claim = ClaimOf(joiner);
  *claim.mutable_probes() = opened.probes();
  EXPERTD_ASSIGN_OR_RETURN(const auto group, AwaitTable(joiner, member, claim));
  return group->Enter(member, opened.device(), joiner.deadline, joiner.is_cancelled);
}

absl::StatusOr<std::shared_ptr<Group>> Registry::AwaitTable(const Joiner& joiner, Member& member,
                                                            const v1::Enrolment& claim) {
  const std::string& name = joiner.plan.request.group();
  const std::string& rendezvous = joiner.plan.request.rendezvous();
  const auto moot = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !CheckAlive(joiner, member).ok() || groups_.contains(name) ||
           forming_.at(name).pending.full();
  };
  for (;;) {
    EXPERTD_ASSIGN_OR_RETURN(std::shared_ptr<Group> local, AwaitRanks(joiner, member, claim));
    if (local != nullptr) return local;
    v1::Enrolment patient = claim;
    patient.set_patience_ms(absl::ToInt64Milliseconds(joiner.deadline - SteadyNow()));
    const absl::StatusOr<v1::Table> table =
        peers_->Enrol(rendezvous == kOwnRendezvous ? site_.address() : rendezvous, patient, [&] {
          const absl::MutexLock lock(&mutex_);
          return moot();
        });
    const absl::MutexLock lock(&mutex_);
    if (table.ok() && table->terms().group() == name && !member.cancelled() &&
        !groups_.contains(name)) {
      EXPERTD_RETURN_IF_ERROR(Create(*table));
    }
    if (auto group = GroupOf(member)) return group;
    if (moot()) continue;
    if (table.ok())
      return absl::InternalError("the rendezvous has sent the table of another group");
    if (!absl::IsCancelled(table.status())) return table.status();
    changed_.WaitFor(mutex_, kCancelCheck);
  }
}

absl::StatusOr<std::shared_ptr<Group>> Registry::AwaitRanks(const Joiner& joiner, Member& member,
                                                            const v1::Enrolment& claim) {
  const JoinPlan& plan = joiner.plan;
  const std::string& name = plan.request.group();
  const absl::MutexLock lock(&mutex_);
  for (;; changed_.WaitFor(mutex_, kCancelCheck)) {
    if (auto group = GroupOf(member)) return group;
    EXPERTD_RETURN_IF_ERROR(CheckAlive(joiner, member));
    // The group has formed without this member, which must retry as a newcomer.
    if (groups_.contains(name)) return absl::AbortedError("the group has formed without it");
    PendingGroup& pending = forming_.at(name).pending;
    EXPERTD_RETURN_IF_ERROR(pending.refusal(plan.rank()));
    pending.SetReady(claim);
    if (pending.complete()) {
      const absl::StatusOr<v1::Table> table = pending.Seal();
      if (!table.ok()) {
        pending.RefuseAll(table.status());
        changed_.SignalAll();
        return table.status();
      }
      EXPERTD_RETURN_IF_ERROR(Create(*table));
      return GroupOf(member);
    }
    // The deadline covers only the workers' arrival. A starting engine has its own limit.
    if (pending.full()) continue;
    if (!plan.request.rendezvous().empty()) return nullptr;
    if (SteadyNow() >= joiner.deadline) return pending.TimeoutError(plan);
  }
}

absl::Status Registry::CheckAlive(const Joiner& joiner, const Member& member) const {
  EXPERTD_RETURN_IF_ERROR(CheckWanted(joiner));
  if (member.cancelled()) return absl::CancelledError("the join was cancelled");
  if (member.engine_exited())
    return absl::UnavailableError("the engine of " + member.name() + " has ended");
  return CheckOpen();
}

absl::Status Registry::Create(const v1::Table& table) {
  EXPERTD_ASSIGN_OR_RETURN(const int site, CheckTable(table, site_.daemon()));
  EXPERTD_ASSIGN_OR_RETURN(CheckpointFile checkpoint_file, CheckpointFile::Create());
  const std::string& name = table.terms().group();
  const auto group = groups_[name] =
      std::make_shared<Group>(table, site, peers_, std::move(checkpoint_file), events_);
  Forming& forming = forming_.at(name);
  std::map<int, v1::Enrolment> claims;
  for (const auto& [rank, member] : forming.members) claims[rank] = *forming.pending.claim(rank);
  for (const int rank : group->Create(forming.members, claims)) {
    forming.members.erase(rank);
    forming.pending.Remove(rank, "");
  }
  if (forming.members.empty()) forming_.erase(name);
  if (group->spans()) {
    Log(LogLevel::kInfo,
        absl::StrFormat("group %s spans %d daemons over %s: %s", Quoted(name), table.sites_size(),
                        table.transport(), table.transport_reason()),
        {{"group", name}, {"event", "formed"}});
  }
  changed_.SignalAll();
  return absl::OkStatus();
}

absl::StatusOr<v1::Table> Registry::Enrol(const v1::Enrolment& claim, IsCancelled is_cancelled) {
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan plan, SettleJoin(claim.join()));
  EXPERTD_RETURN_IF_ERROR(ParseAddress("a daemon's address", claim.site().address(), 1).status());
  const absl::Time start = SteadyNow();
  const absl::Time deadline = start + absl::Milliseconds(claim.patience_ms());
  const std::string& name = plan.request.group();
  for (;; absl::SleepFor(kCancelCheck)) {
    if (is_cancelled()) return absl::CancelledError("the join was cancelled");
    const std::string elsewhere = rendezvous_.Whereabouts(name);
    const auto moot = [&] {
      return is_cancelled() || FindGroup(name).ok() || rendezvous_.Whereabouts(name) != elsewhere;
    };
    absl::StatusOr<v1::Table> table;
    if (const auto running = FindGroup(name); running.ok()) {
      table = (*running)->CedeSite(plan, claim, start);
      if (absl::IsUnavailable(table.status()) && SteadyNow() >= deadline) {
        return TimedOut(Purpose::kJoin, plan.rank(), name, plan.timeout(),
                        table.status().message());
      }
    } else if (elsewhere.empty() && plan.rank() >= InitialRanks(plan.request)) {
      if (SteadyNow() < deadline) continue;
      return TimedOut(Purpose::kJoin, plan.rank(), name, plan.timeout(),
                      "the ranks with which the group starts have not all joined");
    } else if (elsewhere.empty()) {
      table = rendezvous_.Enrol(plan, claim, deadline, moot);
    } else {
      v1::Enrolment passed = claim;
      passed.set_patience_ms(absl::ToInt64Milliseconds(deadline - SteadyNow()));
      table = peers_->Enrol(elsewhere, passed, moot);
    }
    if (!absl::IsUnavailable(table.status()) && !absl::IsCancelled(table.status())) return table;
  }
}

v1::Report Registry::Exchange(const v1::Report& report) {
  const absl::StatusOr<std::shared_ptr<Group>> group = FindGroup(report.group());
  if (group.ok() && (*group)->id() == report.id()) return (*group)->Exchange(report);
  const auto lives = [](const v1::RankReport& rank) {
    return rank.stage() != v1::STAGE_VACANT && !rank.newcomer();
  };
  if (!report.sites().empty() && std::ranges::any_of(report.ranks(), lives) &&
      std::ranges::count(report.sites(), site_.daemon(), &v1::Site::daemon) == 0) {
    rendezvous_.Point(report.group(), report.sites(0).address());
  }
  v1::Report unknown;
  unknown.set_unknown(true);
  return unknown;
}

v1::Enrolment Registry::ClaimOf(const Joiner& joiner) const {
  v1::Enrolment claim;
  *claim.mutable_join() = joiner.plan.asked;
  *claim.mutable_site() = site_;
  claim.set_pid(joiner.connection->peer.pid);
  if (!host_.settings.mix_users) claim.set_uid(joiner.connection->peer.uid);
  return claim;
}

absl::Status Registry::CheckWanted(const Joiner& joiner) const {
  if (closed_) return CheckOpen();
  if (joiner.connection->closed || joiner.is_cancelled())
    return absl::CancelledError("the join was cancelled");
  return absl::OkStatus();
}

absl::Status Registry::CheckOpen() const {
  if (stopping_) return absl::UnavailableError("the daemon is stopping");
  if (draining_) return absl::UnavailableError("the daemon is draining, and takes no joins");
  return absl::OkStatus();
}

}  // namespace expertd
