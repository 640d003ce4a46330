// What operators and workers ask of a group that runs.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "daemon/common/log.h"
#include "daemon/supervisor/group.h"
#include "daemon/supervisor/machines/explain.h"

namespace expertd {
namespace {

absl::Status CheckMaskable(const GroupState& state, int rank) {
  if (!state.masks()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "group ", Quoted(state.name()), " has the policy fail, so it cannot go on without a rank"));
  }
  if (InRange(rank, state.ranks())) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("`rank` is %d, but group %s has the ranks 0 to %d", rank,
                      Quoted(state.name()), state.ranks() - 1));
}

}  // namespace

absl::Status Group::Mask(int rank, int by, const std::string& why, bool bar) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(CheckMaskable(state_, rank));
  if (bar && !state_.barred(rank)) {
    state_.Order(NextStamp(state_.orders().stamp()),
                 [rank](v1::Orders& orders) { orders.add_barred(rank); });
  }
  const uint64_t epoch = state_.epoch().number();
  if (!state_.gone(rank)) Accuse(MakeFinding(Revocation::For(Cause::kMasked, rank, by), why));
  React();
  const absl::Time end = SteadyNow() + kNoticeLimit;
  while (!state_.gone(rank) && state_.epoch().number() == epoch && SteadyNow() < end) AwaitChange();
  return absl::OkStatus();
}

absl::Status Group::Unmask(int rank) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(CheckMaskable(state_, rank));
  state_.Order(NextStamp(state_.orders().stamp()), [rank](v1::Orders& orders) {
    auto& barred = *orders.mutable_barred();
    barred.erase(std::remove(barred.begin(), barred.end(), rank), barred.end());
  });
  React();
  return absl::OkStatus();
}

void Group::SetTimeout(absl::Duration timeout) {
  const absl::MutexLock lock(&mutex_);
  state_.Order(NextStamp(state_.orders().stamp()), [timeout](v1::Orders& orders) {
    orders.set_timeout_ms(absl::ToInt64Milliseconds(timeout));
  });
  React();
}

v1::GroupStatus Group::Describe() {
  const absl::MutexLock lock(&mutex_);
  return DescribeLocked();
}

v1::GroupStatus Group::DescribeLocked() {
  Sample(SteadyNow(), false);
  v1::GroupStatus status = DescribeGroup(state_);
  for (const auto& [rank, seat] : seats_) {
    if (seat.member == nullptr) continue;
    v1::RankStatus& own = *status.mutable_ranks(rank);
    seat.member->Describe(own);
    if (seat.member->cancelled()) own.set_state(v1::RANK_STATE_LEFT);
  }
  return status;
}

v1::WhyResponse Group::Why() {
  const absl::MutexLock lock(&mutex_);
  const absl::Time start = SteadyNow();
  for (bool unheard = true; unheard && SteadyNow() < start + 2 * kSilence;) {
    unheard = false;
    for (int site = 0; site < state_.sites(); ++site) {
      const GroupState::Contact& contact = state_.contact(site);
      if (site == state_.own_site() || contact.heard >= start || !contact.silence.empty()) continue;
      if (lines_[site].last_call >= start && !lines_[site].busy_since) continue;
      unheard = true;
      Call(site, absl::ZeroDuration());
    }
    if (unheard) AwaitChange();
  }
  Sample(SteadyNow(), true);
  v1::WhyResponse response = ExplainWaits(state_);
  *response.mutable_group() = DescribeLocked();
  return response;
}

}  // namespace expertd
