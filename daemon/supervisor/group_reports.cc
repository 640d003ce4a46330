// The trade of reports with the group's other daemons, and what their silence means.

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "daemon/supervisor/group.h"
#include "daemon/supervisor/machines/explain.h"

namespace expertd {
namespace {

constexpr absl::Duration kHeartbeat = absl::Seconds(1);
constexpr absl::Duration kRetry = absl::Milliseconds(100);
/// A daemon that does not know the group may not have got its table yet.
constexpr absl::Duration kTableDelay = absl::Seconds(5);
/// A group of which only silent daemons might have a worker is forgotten after this.
constexpr absl::Duration kAbandonment = absl::Seconds(30);

}  // namespace

void Group::WatchSites(absl::Time now) {
  // A supervisor that was itself held up cannot tell how long others have taken.
  const bool held_up = now - std::exchange(last_tick_, now) > kSilence / 2;
  if (!spans_) return;
  bool abandoned = true;
  for (int rank = 0; rank < state_.ranks(); ++rank) {
    const bool lost =
        state_.silent(rank) && now - state_.contact(state_.site_of(rank)).heard > kAbandonment;
    abandoned &= lost || state_.stage(rank) == v1::STAGE_VACANT || state_.rank(rank).newcomer();
  }
  ended_ |= abandoned;
  for (int site = 0; site < state_.sites(); ++site) {
    GroupState::Contact& contact = state_.contact(site);
    Line& line = lines_[site];
    if (line.busy_since && held_up) line.busy_since = now;
    if (line.busy_since && now - std::max(*line.busy_since, contact.heard) > kSilence &&
        contact.silence.empty()) {
      contact.silence = "a call has had no answer for " + absl::FormatDuration(kSilence);
      React();
    }
    // The lost daemon may be the rendezvous, and come back at another address.
    const std::string& rendezvous = state_.table().terms().rendezvous();
    if (!contact.silence.empty() && rendezvous != kOwnRendezvous &&
        now - last_notice_ >= kHeartbeat) {
      last_notice_ = now;
      peers_->Exchange(rendezvous, state_.MakeReport(), [](const absl::StatusOr<v1::Report>&) {});
    }
    if (line.acknowledged < state_.revision() || !contact.silence.empty()) {
      Call(site, kRetry);
    } else if (now - contact.heard >= kHeartbeat) {
      Call(site, kHeartbeat);
    }
  }
}

void Group::Call(int site, absl::Duration interval) {
  Line& line = lines_[site];
  const absl::Time now = SteadyNow();
  if (site == state_.own_site() || state_.superseded() || line.busy_since ||
      now - line.last_call < interval)
    return;
  line.busy_since = line.last_call = now;
  Sample(now, true);
  const v1::Site& callee = state_.table().sites(site);
  peers_->Exchange(callee.address(), state_.MakeReport(),
                   [self = weak_from_this(), site, daemon = callee.daemon(),
                    revision = state_.revision()](const absl::StatusOr<v1::Report>& answer) {
                     if (const auto group = self.lock())
                       group->OnAnswer(site, daemon, revision, answer);
                   });
}

void Group::OnAnswer(int site, const std::string& daemon, uint64_t revision,
                     const absl::StatusOr<v1::Report>& answer) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = SteadyNow();
  Line& line = lines_[site];
  line.busy_since.reset();
  GroupState::Contact& contact = state_.contact(site);
  if (daemon != state_.table().sites(site).daemon()) return React();
  if (!answer.ok()) {
    // Its own call may have come since this one failed.
    if (contact.heard <= line.last_call) contact.silence = Printable(answer.status().message());
    if (contact.silence.empty()) return;
  } else if (!answer->unknown()) {
    line.acknowledged = revision;
    state_.Merge(*answer, now);
  } else {
    line.acknowledged = revision;
    if ((contact.ever_heard && contact.heard <= line.last_call) ||
        now - contact.heard > kTableDelay) {
      contact.silence.clear();
      state_.Vacate(site, "is unknown to its daemon");
    }
  }
  React();
}

v1::Report Group::Exchange(const v1::Report& report) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = SteadyNow();
  const bool first =
      InRange(report.site(), state_.sites()) && !state_.contact(report.site()).ever_heard;
  if (state_.Merge(report, now) || first || state_.superseded()) React();
  Sample(now, true);
  return state_.MakeReport();
}

}  // namespace expertd
