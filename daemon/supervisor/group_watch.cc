// The watchdog's look at a group: its boards, its waits and its links.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "daemon/common/process.h"
#include "daemon/supervisor/group.h"
#include "daemon/supervisor/machines/blame.h"
#include "daemon/supervisor/machines/explain.h"

namespace expertd {
namespace {

/// How often /proc is asked whether an engine is stopped.
constexpr absl::Duration kEngineLook = absl::Milliseconds(100);
/// A link that breaks may be the first sign of a death, of which the news is on its way.
constexpr absl::Duration kLinkDoubt = absl::Milliseconds(250);
/// How long the leader gathers complaints, so that it sees which end they have in common.
constexpr absl::Duration kGathering = absl::Milliseconds(60);
/// How long it does while they do not tell. Transports notice a cut within this time.
constexpr absl::Duration kLongGathering = absl::Seconds(2);
/// From this long before a wait's timeout, the boards along its chain are asked for at each tick.
constexpr absl::Duration kLastStretch = absl::Milliseconds(100);
/// A rank is slow once it is awaited for this or half the timeout, and for kSlowMemory afterwards.
constexpr absl::Duration kSlow = absl::Seconds(1);
constexpr absl::Duration kSlowMemory = absl::Seconds(10);

}  // namespace

bool Group::Tick() {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = SteadyNow();
  const uint64_t revision = state_.revision();
  WatchSites(now);
  Sample(now, false);
  bool busy = false;
  for (auto& [rank, seat] : seats_) busy |= WatchRank(rank, seat, now);
  WatchLinks(now);
  if (std::erase_if(slow_until_, [now](const auto& slow) { return slow.second < now; }) != 0 ||
      slow_until_.size() != state_.contact(state_.own_site()).slow.size()) {
    std::vector<int>& slow = state_.contact(state_.own_site()).slow;
    slow.clear();
    for (const auto& [rank, until] : slow_until_) slow.push_back(rank);
    state_.Touch();
  }
  if (state_.revision() != revision) React();
  return busy || !link_errors_.empty() || complaints_since_.has_value();
}

void Group::Sample(absl::Time now, bool engines_too) {
  for (auto& [rank, seat] : seats_) {
    if (seat.member == nullptr || seat.epoch != state_.epoch().number()) continue;
    v1::RankReport& report = state_.own_rank(rank);
    seat.watch.Sample(seat.member->page(), state_.ranks(), now, report);
    if (!engines_too || now - seat.engine_looked_at < kEngineLook) continue;
    seat.engine_looked_at = now;
    report.set_engine_stopped(!seat.member->engine_exited() &&
                              IsStopped(seat.member->engine_pid()));
  }
}

bool Group::WatchRank(int rank, Seat& seat, absl::Time now) {
  if (seat.member == nullptr) return false;
  const std::vector<wire::LinkError> errors = seat.member->TakeLinkErrors();
  if (state_.stage(rank) != v1::STAGE_RUNNING || seat.member->cancelled()) return false;
  for (const wire::LinkError& error : errors) {
    if (error.epoch() != state_.epoch().number() || !InRange(error.peer(), state_.ranks()))
      continue;
    link_errors_.push_back({rank, error.peer(), error.epoch(), error.message(), now});
  }
  if (const std::optional<Failure> failure = FirstBreakingFailure(seat.member->page().board())) {
    Accuse(FindingOfFailure(state_, rank, failure->fault));
  }
  bool waits = false;
  for (int lane = 0; lane < kLanes && state_.verdict() == nullptr; ++lane) {
    if (WaitOf(state_, rank, lane) == nullptr) continue;
    waits = true;
    WatchWait(rank, lane, now);
  }
  return waits;
}

void Group::WatchWait(int rank, int lane, absl::Time now) {
  const int peer = WaitOf(state_, rank, lane)->waiting_for();
  const absl::Duration waited = absl::Milliseconds(WaitOf(state_, rank, lane)->waited_ms());
  const absl::Duration timeout = absl::Milliseconds(state_.rank(rank).timeout_ms());
  const absl::Duration slow = std::min(kSlow, timeout / 2);
  if (waited < slow / 2) return;
  const absl::Duration interval = waited + kLastStretch >= timeout ? kBusyTick / 2 : slow / 4;
  const std::vector<int> chain = ChainOf(state_, rank, lane);
  for (const int other : chain) Call(state_.site_of(other), interval);

  const bool current =
      state_.is_own(peer) || now - state_.contact(state_.site_of(peer)).heard < slow / 2;
  if (waited >= slow && chain.size() == 1 && current && !state_.gone(peer) &&
      absl::Milliseconds(state_.rank(peer).idle_ms()) >= slow / 2 &&
      !IsUndelivered(state_, rank, lane)) {
    if (slow_until_.insert_or_assign(peer, now + kSlowMemory).second) {
      Log(LogLevel::kWarning,
          absl::StrFormat("%s of group %s is slow: rank %d has waited %s for it", state_.Name(peer),
                          Quoted(state_.name()), rank, absl::FormatDuration(waited)),
          {{"group", state_.name()}, {"rank", peer}, {"event", "slow"}});
    }
  }
  if (waited < timeout) return;
  Sample(now, true);
  if (const std::optional<v1::Finding> finding = Judge(state_, rank, lane, now)) Conclude(*finding);
}

void Group::Conclude(const v1::Finding& finding) {
  const Fault fault = FaultOf(finding);
  if (!state_.masks() || fault.rank == fault.subject) return Accuse(finding);
  if (fault.cause == Cause::kLinkDown && !state_.silent(fault.rank)) {
    // If each end masked the other, both would be lost.
    std::vector<v1::Finding>& complaints = state_.contact(state_.own_site()).complaints;
    if (std::ranges::count(complaints, finding.revocation(), &v1::Finding::revocation) != 0) return;
    complaints.push_back(finding);
    return state_.Touch();
  }
  Accuse(finding);
  if (fault.cause != Cause::kTimeout || !state_.silent(fault.rank)) return;
  // With no daemon to tell them of this, the node's other ranks cannot go on either.
  for (int rank = 0; rank < state_.ranks(); ++rank) {
    if (state_.site_of(rank) != state_.site_of(fault.rank) || state_.gone(rank)) continue;
    Accuse(MakeFinding(Revocation::For(Cause::kMasked, rank, static_cast<int>(fault.subject)),
                       finding.detail()));
  }
}

void Group::WatchLinks(absl::Time now) {
  std::erase_if(link_errors_, [&](const LinkError& error) {
    mutex_.AssertHeld();
    const int site = state_.site_of(error.peer);
    if (error.epoch != state_.epoch().number() || !state_.active(error.rank) ||
        state_.rank(error.rank).closing() || state_.gone(error.peer) ||
        state_.rank(error.peer).closing()) {
      return true;
    }
    Call(site, kBusyTick);
    const absl::Time heard = site == state_.own_site() ? now : state_.contact(site).heard;
    if (error.peer != error.rank && !state_.silent(error.peer) &&
        heard < error.reported + kLinkDoubt)
      return false;
    state_.events().set_link_errors(state_.events().link_errors() + 1);
    const bool stopped = !state_.silent(error.peer) && state_.rank(error.peer).engine_stopped();
    Conclude(MakeFinding(
        Revocation::For(Cause::kLinkDown, error.peer, error.rank),
        Printable(stopped
                      ? "the engine of " + state_.Name(error.peer) + " is stopped"
                      : absl::StrCat("on node ", state_.table().sites(state_.own_site()).name(),
                                     ", ", state_.table().transport(), " says: ", error.message))));
    return true;
  });

  int leader = 0;
  while (leader < state_.ranks() && (state_.gone(leader) || state_.silent(leader))) ++leader;
  const bool leads = state_.masks() && leader < state_.ranks() && state_.is_own(leader);
  const Resolution resolution = leads ? ResolveComplaints(state_) : Resolution();
  if (resolution.findings.empty()) return complaints_since_.reset();
  if (!complaints_since_) complaints_since_ = now;
  // Kernels wait for the timeout and a second more before they give up by themselves.
  const absl::Duration spare = absl::Milliseconds(state_.rank(leader).timeout_ms()) + kSilence / 2;
  if (now - *complaints_since_ <
      (resolution.doubtful ? std::min(kLongGathering, spare) : kGathering))
    return;
  for (const v1::Finding& finding : resolution.findings) Accuse(finding);
  complaints_since_.reset();
}

}  // namespace expertd
