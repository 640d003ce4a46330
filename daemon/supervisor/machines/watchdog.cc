#include "daemon/supervisor/machines/watchdog.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/supervisor/machines/blame.h"
#include "daemon/supervisor/machines/explain.h"

namespace expertd {
namespace {

/// A link error is held back this long, since news of the peer's death may be on its way.
constexpr absl::Duration kLinkDoubt = absl::Milliseconds(250);
/// How long the hub gathers complaints, so that it sees which end they have in common.
constexpr absl::Duration kGathering = absl::Milliseconds(60);
/// How long it gathers while the end at fault is unclear. Transports notice a cut within this time.
constexpr absl::Duration kLongGathering = absl::Seconds(2);
/// From this long before a wait's timeout, each tick asks for reports on the ranks in its chain.
constexpr absl::Duration kLastStretch = absl::Milliseconds(100);
/// A rank is slow once it has been awaited for kSlow, or half the timeout if that is less. It stays
/// so for kSlowMemory.
constexpr absl::Duration kSlow = absl::Seconds(1);
constexpr absl::Duration kSlowMemory = absl::Seconds(10);

void Conclude(Turn& turn, const v1::Finding& finding) {
  GroupState& state = turn.state;
  const Fault fault = FaultOf(finding);
  if (!state.masks() || fault.rank == fault.subject) return Accuse(turn, finding);
  if (fault.cause == Cause::kLinkDown && !state.silent(fault.rank)) {
    // Let the hub choose an end. If each end masked the other, both would be lost.
    std::vector<v1::Finding> complaints = state.contact(state.own_site()).complaints;
    const auto repeats = [&](const v1::Finding& earlier) {
      return FaultOf(earlier).rank == fault.rank && FaultOf(earlier).subject == fault.subject;
    };
    if (std::ranges::any_of(complaints, repeats)) return;
    complaints.push_back(finding);
    return state.SetComplaints(state.own_site(), std::move(complaints));
  }
  Accuse(turn, finding);
  if (fault.cause != Cause::kTimeout || !state.silent(fault.rank)) return;
  // The silent daemon cannot tell its other ranks of the mask, so they are masked too.
  for (const int rank : state.ranks_of(state.site_of(fault.rank))) {
    if (state.gone(rank)) continue;
    Accuse(turn, MakeFinding(Revocation::For(Cause::kMasked, rank, static_cast<int>(fault.subject)),
                             finding.detail()));
  }
}

}  // namespace

void Watchdog::Observe(GroupState& state, int rank, const BoardSample& sample, absl::Time now) {
  Watched& watched = ranks_[rank];
  watched.watch.Take(sample, state.ranks(), now, state.readings(rank));
  watched.failure = sample.failure;
  watched.cancelled = sample.cancelled;
}

void Watchdog::OnLinkError(const GroupState& state, LinkError error, absl::Time now) {
  if (state.stage(error.rank) != v1::STAGE_RUNNING || !InRange(error.peer, state.ranks())) return;
  doubts_.push_back({std::move(error), now});
}

void Watchdog::TakeLastFailure(Turn& turn, int rank) const {
  const GroupState& state = turn.state;
  if (state.masks() || state.stage(rank) != v1::STAGE_RUNNING) return;
  const std::optional<Fault>& failure = ranks_.at(rank).failure;
  if (failure && failure->rank != rank && failure->cause != Cause::kCancelled)
    Accuse(turn, FindingOfFailure(state, rank, *failure));
}

bool Watchdog::Tick(Turn& turn, Gossip& gossip) {
  const GroupState& state = turn.state;
  bool waits = false;
  for (const auto& [rank, watched] : ranks_) {
    if (state.stage(rank) != v1::STAGE_RUNNING || watched.cancelled) continue;
    if (watched.failure && state.verdict() == nullptr)
      Accuse(turn, FindingOfFailure(state, rank, *watched.failure));
    for (int lane = 0; lane < kLanes && state.verdict() == nullptr; ++lane) {
      if (WaitOf(state, rank, lane) == nullptr) continue;
      waits = true;
      WatchWait(turn, gossip, rank, lane);
    }
  }
  std::erase_if(doubts_, [&](const Doubt& doubt) { return Resolve(turn, gossip, doubt); });
  Arbitrate(turn);
  ListSlow(turn);
  return waits || !doubts_.empty() || complaints_since_.has_value();
}

void Watchdog::WatchWait(Turn& turn, Gossip& gossip, int rank, int lane) {
  GroupState& state = turn.state;
  const int peer = WaitOf(state, rank, lane)->waiting_for();
  const absl::Duration waited = LatenessOf(state, rank, lane);
  const absl::Duration patience = PatienceOf(state, rank, lane, turn.now);
  if (4 * waited < std::min(2 * kSlow, patience)) return;
  const absl::Duration slow =
      std::min(kSlow, absl::Milliseconds(state.rank(rank).timeout_ms()) / 2);
  const absl::Duration interval = waited + kLastStretch >= patience ? kBusyTick / 2 : slow / 4;
  const std::optional<int> hindrance = HinderedBy(state, rank, lane, turn.now);
  const std::vector<int> chain = ChainOf(state, rank, lane);
  // Limit the rate for each lane, since the board may name a different peer at each tick.
  if (absl::Time& asked = ranks_.at(rank).asked[lane]; turn.now - asked >= interval) {
    asked = turn.now;
    for (const int other : chain) gossip.Ask(state.site_of(other), interval / 2);
    if (hindrance && state.active(*hindrance)) gossip.Ask(state.site_of(*hindrance), interval / 2);
  }

  const bool current =
      state.is_own(peer) || turn.now - state.contact(state.site_of(peer)).heard < slow / 2;
  if (waited >= slow && chain.size() == 1 && current && !state.gone(peer) && !hindrance &&
      absl::Milliseconds(state.rank(peer).idle_ms()) >= slow / 2 &&
      !IsUndelivered(state, rank, lane) &&
      slow_until_.insert_or_assign(peer, turn.now + kSlowMemory).second) {
    state.Tell(state.site_of(peer));
    turn.actions.emplace_back(action::Log{
        LogLevel::kWarning,
        absl::StrFormat("%s of group %s is slow: rank %d has waited %s for it", state.Name(peer),
                        Quoted(state.name()), rank, absl::FormatDuration(waited)),
        "slow", peer});
  }
  if (const std::optional<v1::Finding> finding = Judge(state, rank, lane, turn.now))
    Conclude(turn, *finding);
}

bool Watchdog::Resolve(Turn& turn, Gossip& gossip, const Doubt& doubt) {
  GroupState& state = turn.state;
  const auto& [rank, peer, epoch, message] = doubt.error;
  if (epoch != state.epoch().number() || !state.active(rank) || state.rank(rank).closing() ||
      state.gone(peer) || state.rank(peer).closing()) {
    return true;
  }
  gossip.Ask(state.site_of(peer), kBusyTick);
  const absl::Time heard = state.is_own(peer) ? turn.now : state.contact(state.site_of(peer)).heard;
  if (peer != rank && !state.silent(peer) && heard < doubt.reported + kLinkDoubt) return false;
  state.events().set_link_errors(state.events().link_errors() + 1);
  const bool stopped = !state.silent(peer) && state.rank(peer).engine_stopped();
  const std::string detail =
      stopped ? "the engine of " + state.Name(peer) + " is stopped"
              : absl::StrCat("on node ", state.table().sites(state.own_site()).name(), ", ",
                             state.table().transport(), " says: ", message);
  Conclude(turn, MakeFinding(Revocation::For(Cause::kLinkDown, peer, rank), Printable(detail)));
  return true;
}

void Watchdog::Arbitrate(Turn& turn) {
  const GroupState& state = turn.state;
  const bool leads = state.masks() && state.hub() == state.own_site();
  const Resolution resolution = leads ? ResolveComplaints(state) : Resolution();
  if (resolution.findings.empty()) return complaints_since_.reset();
  if (!complaints_since_) complaints_since_ = turn.now;
  // Decide within the kernels' grace, another timeout plus 1 s, or they give up by themselves.
  int64_t timeout_ms = 0;
  for (const int rank : state.own_ranks())
    timeout_ms = std::max(timeout_ms, state.rank(rank).timeout_ms());
  const absl::Duration spare = absl::Milliseconds(timeout_ms) + kSilence / 2;
  const absl::Duration gathering =
      resolution.doubtful ? std::min(kLongGathering, spare) : kGathering;
  if (turn.now - *complaints_since_ < gathering) return;
  for (const v1::Finding& finding : resolution.findings) Accuse(turn, finding);
  complaints_since_.reset();
}

void Watchdog::ListSlow(Turn& turn) {
  std::vector<int> slow;
  for (auto next = slow_until_.begin(); next != slow_until_.end();) {
    if (next->second >= turn.now) {
      slow.push_back((next++)->first);
      continue;
    }
    turn.state.Tell(turn.state.site_of(next->first));
    next = slow_until_.erase(next);
  }
  turn.state.SetSlow(turn.state.own_site(), std::move(slow));
}

}  // namespace expertd
