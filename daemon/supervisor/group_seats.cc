// Who holds each of this site's ranks: members come, are adopted, lose their engines, and go.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "daemon/supervisor/group.h"
#include "daemon/supervisor/names.h"

namespace expertd {
namespace {

/// How long the rest wait for what a rank has sent before it went: one that has left or whose loss
/// breaks the group anyway, and one that has died under the policy `mask`.
constexpr absl::Duration kFlushLimit = absl::Seconds(5);
constexpr absl::Duration kHastyFlushLimit = absl::Milliseconds(30);

}  // namespace

std::vector<int> Group::Found(const std::map<int, std::shared_ptr<Member>>& claimants) {
  const absl::MutexLock lock(&mutex_);
  const bool founder = state_.epoch().number() != 0;
  std::vector<int> seated;
  for (const auto& [rank, member] : claimants) {
    if (!seats_.contains(rank) || !CheckTerms(member->plan()).ok()) continue;
    Take(member, /*newcomer=*/!founder);
    if (founder) state_.SetStage(rank, v1::STAGE_CALLED);
    seated.push_back(rank);
  }
  React();
  return seated;
}

void Group::Restore(const wire::SavedGroup& saved, std::vector<Member::Adopted> adopted) {
  const absl::MutexLock lock(&mutex_);
  state_.Restore(saved.report(), saved.events());
  if (spans_) state_.SetOwnAddress(peers_->address().ToString());
  for (Member::Adopted& one : adopted) {
    for (int i = 0; i < std::ssize(one.windows); ++i) {
      seats_.at(one.first_local_rank + i).window = std::make_shared<Fd>(std::move(one.windows[i]));
    }
    Seat& seat = seats_.at(one.member->rank());
    seat.member = one.member;
    v1::RankStatus described;
    one.member->Describe(described);
    seat.device = described.device();
    seat.epoch = state_.epoch().number();
    seat.told_gone.assign(state_.ranks(), false);
    seat.watch = BoardWatch(SteadyNow());
    Introduce(*one.member);
  }
  for (const auto& [rank, seat] : seats_) {
    const v1::Stage stage = state_.stage(rank);
    masked_[rank] = stage != v1::STAGE_RUNNING;
    if (seat.member == nullptr) {
      if (stage != v1::STAGE_VACANT)
        state_.SetStage(rank, v1::STAGE_VACANT, "was lost with its engine");
    } else if (stage != v1::STAGE_OUT &&
               (stage != v1::STAGE_RUNNING || state_.rank(rank).closing())) {
      state_.SetStage(rank, v1::STAGE_OUT, "was in a reset when its supervisor ended");
    }
  }
  React();
}

Group::Seat* Group::SeatOf(const Member& member) {
  const auto seat = seats_.find(member.rank());
  return seat != seats_.end() && seat->second.member.get() == &member ? &seat->second : nullptr;
}

bool Group::Seats(const Member& member) const {
  const absl::MutexLock lock(&mutex_);
  const auto seat = seats_.find(member.rank());
  return seat != seats_.end() && seat->second.member.get() == &member;
}

void Group::Take(const std::shared_ptr<Member>& member, bool newcomer) {
  Seat& seat = seats_.at(member->rank());
  seat = {.member = member,
          .window = seat.window,
          .device = seat.device,
          .watch = BoardWatch(SteadyNow()),
          .busy = true};
  v1::RankReport& report = state_.own_rank(member->rank());
  report.set_pid(member->connection().peer.pid);
  report.set_newcomer(newcomer);
  report.set_engine_lost(false);
  state_.SetStage(member->rank(), v1::STAGE_OUT, "is joining");
}

absl::Status Group::CheckTerms(const JoinPlan& plan) const {
  const v1::Table& table = state_.table();
  const int nodes = static_cast<int>(state_.node_starts().size()) - 1;
  v1::JoinRequest asked = plan.asked;
  // These have served to form the group.
  asked.set_rendezvous(table.terms().rendezvous());
  asked.set_transport(table.terms().transport());
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan ours,
                           SettleJoin(table.terms(), nodes, table.transport()));
  if (asked.ranks() != state_.ranks()) return CheckAgreement(ours, plan);
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan theirs, SettleJoin(asked, nodes, table.transport()));
  return CheckAgreement(ours, theirs);
}

absl::Status Group::Refusal(int rank, const std::string& claimant,
                            const absl::Status& obstacle) const {
  std::vector<int> remaining;
  bool dissolving = ended_;
  for (int other = 0; other < state_.ranks(); ++other) {
    const v1::RankReport& report = state_.rank(other);
    const auto seat = seats_.find(other);
    const Member* member = seat == seats_.end() ? nullptr : seat->second.member.get();
    const bool vacant = report.stage() == v1::STAGE_VACANT;
    dissolving |= vacant || report.newcomer() || report.engine_lost() || report.closing() ||
                  state_.silent(other) || (member != nullptr && member->Departing());
    if (!vacant || (member != nullptr && !member->Harmless())) remaining.push_back(other);
  }
  if (dissolving) {
    return absl::UnavailableError(absl::StrCat(ListRanks(remaining,
                                                         [this](int other) {
                                                           mutex_.AssertHeld();
                                                           return state_.Name(other);
                                                         }),
                                               " of the earlier group of that name did not leave",
                                               obstacle.ok() ? "" : ", and ", obstacle.message()));
  }
  EXPERTD_RETURN_IF_ERROR(obstacle);
  const std::string holder = state_.Describe(rank);
  return absl::AlreadyExistsError(
      absl::StrFormat("%s is taken by %s, so %s cannot have it", RankOfGroup(rank, state_.name()),
                      holder.empty() ? "another worker" : holder, claimant));
}

absl::Status Group::CheckNewcomer(const JoinPlan& plan, pid_t pid) const {
  const absl::MutexLock lock(&mutex_);
  const int rank = plan.rank();
  absl::Status obstacle = CheckTerms(plan);
  if (obstacle.ok() && !ended_ && state_.stage(rank) == v1::STAGE_VACANT) {
    if (!state_.is_own(rank)) {
      obstacle = absl::FailedPreconditionError(
          absl::StrCat("a replacement for rank ", rank,
                       " must join on its node, or on one with no part in the group"));
    } else if (const Seat& seat = seats_.at(rank);
               seat.member == nullptr || seat.member->Harmless()) {
      return absl::OkStatus();
    }
  }
  return Refusal(rank, absl::StrCat("pid ", pid), obstacle);
}

void Group::SeatNewcomer(const std::shared_ptr<Member>& member) {
  const absl::MutexLock lock(&mutex_);
  Take(member, /*newcomer=*/true);
  React();
}

absl::StatusOr<v1::Table> Group::CedeSite(const JoinPlan& plan, const v1::Enrolment& claim,
                                          absl::Time since) {
  const absl::MutexLock lock(&mutex_);
  const absl::Status obstacle = CheckTerms(plan);
  bool free = obstacle.ok() && !ended_ && !state_.is_own(plan.rank());
  const int site = free ? state_.site_of(plan.rank()) : 0;
  const v1::Site& holder = state_.table().sites(site);
  if (free && holder.generation() != 0 && holder.daemon() == claim.site().daemon() &&
      !state_.contact(site).ever_heard) {
    return state_.table();
  }
  // The claim may be the first news that the site is lost, so only a later report refutes it.
  const bool outdated = free && state_.contact(site).heard < since && !state_.silent(plan.rank());
  for (int rank = 0; rank < state_.ranks() && free; ++rank) {
    const bool lost = state_.silent(rank) && (state_.gone(rank) || state_.verdict() != nullptr);
    free = state_.site_of(rank) != site || state_.stage(rank) == v1::STAGE_VACANT || lost;
  }
  if (!free && outdated) {
    Call(site, kCancelCheck);
    return absl::UnavailableError(absl::StrCat("the daemon of ", state_.Name(plan.rank()),
                                               " has not said whether that still runs"));
  }
  if (!free) {
    return Refusal(plan.rank(), absl::StrCat("pid ", claim.pid(), " of node ", claim.site().name()),
                   obstacle);
  }
  v1::Site successor = claim.site();
  successor.set_generation(NextStamp(holder.generation()));
  Log(LogLevel::kInfo,
      absl::StrFormat("node %s takes the place of node %s in group %s", successor.name(),
                      holder.name(), Quoted(state_.name())),
      {{"group", state_.name()}, {"event", "node_replaced"}});
  state_.Replace(site, successor, SteadyNow());
  React();
  return state_.table();
}

void Group::Retire(Member& member, bool orderly, const std::string& reason) {
  const int rank = member.rank();
  absl::ReleasableMutexLock before(&mutex_);
  const bool flush = spans_ && SeatOf(member) != nullptr && state_.stage(rank) == v1::STAGE_RUNNING;
  const bool hasty = state_.masks() && !orderly;
  if (flush) {
    state_.own_rank(rank).set_closing(true);
    state_.Touch();
    React();
  }
  before.Release();
  if (flush) member.Rest(hasty ? kHastyFlushLimit : kFlushLimit).IgnoreError();

  const absl::MutexLock lock(&mutex_);
  if (SeatOf(member) != nullptr) {
    state_.SetStage(rank, v1::STAGE_VACANT, reason);
    React();
  }
  // The daemon may end with this engine, and its peers must know by then.
  const uint64_t revision = state_.revision();
  const auto unaware = [&] {
    mutex_.AssertHeld();
    for (int site = 0; site < state_.sites(); ++site) {
      const bool listens = site != state_.own_site() && state_.contact(site).silence.empty();
      if (listens && lines_[site].acknowledged < revision) return !state_.superseded();
    }
    return false;
  };
  for (const absl::Time end = SteadyNow() + kNoticeLimit; unaware() && SteadyNow() < end;)
    AwaitChange();
  member.Dismiss();
}

bool Group::LoseEngine(const Member& member) {
  const absl::MutexLock lock(&mutex_);
  if (SeatOf(member) == nullptr || member.cancelled()) return false;
  v1::RankReport& report = state_.own_rank(member.rank());
  // An engine that ends again and again is started only by a reset.
  const bool revive = !report.engine_lost() && !SeatOf(member)->busy;
  report.set_engine_lost(true);
  state_.SetStage(member.rank(), v1::STAGE_OUT, "has lost its engine");
  React();
  return revive;
}

absl::Status Group::Revive(Member& member) {
  absl::ReleasableMutexLock before(&mutex_);
  const NodeFiles files = FilesOf(member.rank());
  before.Release();
  EXPERTD_ASSIGN_OR_RETURN(const bool revived, member.Revive(files));
  if (!revived) return absl::OkStatus();
  Log(LogLevel::kInfo,
      absl::StrFormat("%s has a new engine, pid %d", member.name(), member.engine_pid()),
      {{"group", member.plan().request.group()},
       {"rank", member.rank()},
       {"event", "engine_restarted"}});
  const absl::MutexLock lock(&mutex_);
  state_.events().set_engine_restarts(state_.events().engine_restarts() + 1);
  return absl::OkStatus();
}

NodeFiles Group::FilesOf(int rank) const {
  NodeFiles files{ledger_.fd()};
  const int node = state_.node_of(rank);
  for (int other = state_.node_starts()[node]; other < state_.node_starts()[node + 1]; ++other) {
    files.windows.push_back(seats_.at(other).window);
  }
  return files;
}

bool Group::Finished() const {
  const absl::MutexLock lock(&mutex_);
  return ended_ && std::ranges::all_of(seats_, [this](const auto& seat) {
           mutex_.AssertHeld();
           const Member* member = seat.second.member.get();
           return member == nullptr ||
                  (state_.stage(seat.first) == v1::STAGE_VACANT && member->engine_exited());
         });
}

}  // namespace expertd
