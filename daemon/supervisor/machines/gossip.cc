#include "daemon/supervisor/machines/gossip.h"

#include <algorithm>
#include <utility>

#include "daemon/supervisor/machines/explain.h"
#include "daemon/supervisor/machines/reports.h"

namespace expertd {
namespace {

constexpr absl::Duration kHeartbeat = absl::Seconds(1);
constexpr absl::Duration kRetry = absl::Milliseconds(100);
/// For this long, a daemon that does not know the group may just be waiting for its table.
constexpr absl::Duration kTableDelay = absl::Seconds(5);
/// A group ends once every daemon that might still have a worker has been silent this long.
constexpr absl::Duration kAbandonment = absl::Seconds(30);

/// Stretches each site's `interval` once there are more than kHeartbeatsOfASecond sites to call.
absl::Duration Shared(absl::Duration interval, int sites) {
  return sites <= kHeartbeatsOfASecond ? interval : interval * sites / kHeartbeatsOfASecond;
}

bool IsAbandoned(const GroupState& state, absl::Time now) {
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (state.stage(rank) == v1::STAGE_VACANT || state.rank(rank).newcomer()) continue;
    const std::optional<GroupState::Silence>& silence = state.contact(state.site_of(rank)).silence;
    if (!silence || now - silence->since <= kAbandonment) return false;
  }
  return true;
}

}  // namespace

void Gossip::Ask(int site, absl::Duration interval) {
  lines_[site].asked = std::min(lines_[site].asked, interval);
}

bool Gossip::AskAll(const GroupState& state, absl::Time start) {
  bool unheard = false;
  for (int site = 0; site < state.sites(); ++site) {
    const GroupState::Contact& contact = state.contact(site);
    if (!state.is_peer(site) || contact.heard >= start || contact.silence) continue;
    if (lines_[site].last_call >= start && !lines_[site].busy_since) continue;
    unheard = true;
    Ask(site, absl::ZeroDuration());
  }
  return unheard;
}

bool Gossip::HasSpread(const GroupState& state, uint64_t revision) const {
  for (int site = 0; site < state.sites() && !state.superseded(); ++site) {
    const bool listens = state.is_peer(site) && !state.contact(site).silence;
    if (listens && lines_[site].acknowledged < revision) return false;
  }
  return true;
}

void Gossip::Tick(Turn& turn) {
  GroupState& state = turn.state;
  state.NoteTime(turn.now);
  const absl::Time stale = turn.now - Shared(kHeartbeat, state.sites() - 1);
  int silent = 0;
  for (int site = 0; site < state.sites(); ++site) {
    const GroupState::Contact& contact = state.contact(site);
    Line& line = lines_[site];
    // The time for which this supervisor was itself stalled says nothing of its peers.
    if (line.busy_since) line.busy_since = std::max(*line.busy_since, state.awake_since());
    if (line.busy_since && !contact.silence &&
        turn.now - std::max(*line.busy_since, contact.heard) > kSilence) {
      state.SetSilence(site, {{*line.busy_since,
                               "a call has had no answer for " + absl::FormatDuration(kSilence)}});
    }
    silent += contact.silence ? 1 : 0;
    if (contact.heard <= stale) Ask(site, turn.now - stale);
    if (contact.ever_heard && !contact.silence && state.outdated(site)) Ask(site, kRetry);
  }
  if (silent == 0) return;
  for (int site = 0; site < state.sites(); ++site) {
    if (state.contact(site).silence) Ask(site, Shared(kRetry, silent));
  }
  TickSilent(turn);
}

void Gossip::TickSilent(Turn& turn) {
  if (turn.now - last_notice_ < kHeartbeat || turn.state.superseded()) return;
  last_notice_ = turn.now;
  if (IsAbandoned(turn.state, turn.now)) turn.state.End();
  // The lost daemon may be the rendezvous, so tell its successor where the group runs.
  turn.actions.emplace_back(action::Notify{MakeNotice(turn.state)});
}

void Gossip::OnAnswer(Turn& turn, const action::Call::Ticket& ticket,
                      const absl::StatusOr<v1::Report>& answer) {
  GroupState& state = turn.state;
  Line& line = lines_[ticket.site];
  line.busy_since.reset();
  if (ticket.generation != state.table().sites(ticket.site).generation()) return;
  line.failed = !answer.ok();
  const GroupState::Contact& contact = state.contact(ticket.site);
  // A failed call proves nothing if the site has called us since it began.
  const bool unheard = contact.heard <= line.last_call;
  if (!answer.ok()) {
    if (unheard)
      state.SetSilence(ticket.site, {{line.last_call, Printable(answer.status().message())}});
    return;
  }
  line.acknowledged = ticket.revision;
  if (!answer->unknown()) return Merge(state, *answer, turn.now);
  if (unheard && (contact.ever_heard || turn.now - contact.heard > kTableDelay)) {
    state.SetSilence(ticket.site, std::nullopt);
    state.Vacate(ticket.site, "is unknown to its daemon");
  }
}

void Gossip::Flush(Turn& turn) {
  GroupState& state = turn.state;
  for (int site = 0; site < state.sites() && !state.superseded(); ++site) {
    Line& line = lines_[site];
    absl::Duration interval = std::exchange(line.asked, absl::InfiniteDuration());
    if (!state.is_peer(site) || line.busy_since) continue;
    if (line.acknowledged < state.owed(site) && !state.contact(site).silence)
      interval = std::min(interval, line.failed ? kRetry : absl::ZeroDuration());
    if (interval == absl::InfiniteDuration() || turn.now - line.last_call < interval) continue;
    line.busy_since = line.last_call = turn.now;
    turn.actions.emplace_back(action::Call{
        {site, state.table().sites(site).generation(), state.revision()}, MakeReport(state, site)});
  }
}

}  // namespace expertd
