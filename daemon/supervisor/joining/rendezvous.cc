#include "daemon/supervisor/joining/rendezvous.h"

#include "base/clock.h"
#include "daemon/supervisor/machines/names.h"

namespace expertd {
namespace {

/// How long a Point() stays valid: a few heartbeats.
constexpr absl::Duration kPointerLife = absl::Seconds(3);

}  // namespace

void Rendezvous::Point(const std::string& group, const std::string& address) {
  const absl::Time now = SteadyNow();
  const absl::MutexLock lock(&pointers_mutex_);
  std::erase_if(pointers_,
                [now](const auto& old) { return now - old.second.second > kPointerLife; });
  // Keep the first address, so that claims forwarded there need not move.
  auto& [kept, heard] = pointers_.try_emplace(group, address, now).first->second;
  if (kept == address) heard = now;
}

std::string Rendezvous::Whereabouts(const std::string& group) {
  const absl::MutexLock lock(&pointers_mutex_);
  const auto found = pointers_.find(group);
  const bool fresh = found != pointers_.end() && SteadyNow() - found->second.second <= kPointerLife;
  return fresh ? found->second.first : "";
}

absl::StatusOr<v1::Table> Rendezvous::Enrol(const JoinPlan& plan, const v1::Enrolment& claim,
                                            absl::Time deadline, IsCancelled is_cancelled) {
  const std::string& name = plan.request.group();
  const int rank = plan.rank();
  const absl::MutexLock lock(&mutex_);
  if (!gatherings_.contains(name)) gatherings_[name] = std::make_shared<Gathering>(plan);
  const std::shared_ptr<Gathering> gathering = gatherings_[name];
  PendingGroup& pending = gathering->pending;

  // A daemon lets only one worker claim a rank, so its earlier claim must have been abandoned.
  if (const v1::Enrolment* earlier = pending.claim(rank);
      earlier != nullptr && earlier->site().daemon() == claim.site().daemon()) {
    pending.Remove(rank, "cancelled its join");
    ++gathering->tickets[rank];
  }
  absl::Status status = pending.Add(plan, claim, /*ready=*/true);
  if (status.ok()) {
    Log(LogLevel::kDebug,
        absl::StrCat(RankOfGroup(rank, name), " is claimed by node ", claim.site().name()));
    if (pending.complete()) {
      gathering->outcome = pending.Seal();
      gatherings_.erase(name);
      gathering->sealed.SignalAll();
    }
    const int ticket = gathering->tickets[rank];
    while (status.ok()) {
      if (gathering->tickets[rank] != ticket) return absl::CancelledError("the join was cancelled");
      if (gathering->outcome) return *gathering->outcome;
      if (is_cancelled()) {
        status = absl::CancelledError("the join was cancelled");
      } else if (SteadyNow() >= deadline) {
        status = pending.TimeoutError(plan);
      } else {
        // Poll slowly, as a thousand claims may wait here.
        gathering->sealed.WaitFor(mutex_, std::min(4 * kCancelCheck, deadline - SteadyNow()));
      }
    }
    pending.Remove(rank, WithdrawalReason(status));
  }
  if (pending.claims() == 0) gatherings_.erase(name);
  return status;
}

}  // namespace expertd
