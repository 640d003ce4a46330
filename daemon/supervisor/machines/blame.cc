#include "daemon/supervisor/machines/blame.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/supervisor/machines/explain.h"
#include "kernels/host/failures.h"

namespace expertd {
namespace {

/// A report that is older than this is no evidence against a rank.
constexpr absl::Duration kFresh = absl::Milliseconds(200);

/// A stop or a loss cannot have caused a wait that began more than this before it.
constexpr absl::Duration kLead = absl::Seconds(1);
/// Nor can it have caused a wait that began more than this after it: the group had moved on.
constexpr absl::Duration kAftermath = absl::Seconds(10);

bool IsPipe(uint64_t progress) {
  return ProgressOp(progress) == Op::kSend || ProgressOp(progress) == Op::kReceive;
}

std::string NameOperation(uint64_t progress) {
  if (progress == 0) return "none";
  return absl::StrCat(std::string(OpName(ProgressOp(progress))), " ", ProgressSequence(progress));
}

const v1::LaneReport& LaneOf(const GroupState& state, int rank, int lane) {
  const v1::RankReport& report = state.rank(rank);
  return lane < report.lanes_size() ? report.lanes(lane) : v1::LaneReport::default_instance();
}

bool IsFresh(const GroupState& state, int rank, absl::Time now) {
  return state.is_own(rank) || now - state.contact(state.site_of(rank)).heard < kFresh;
}

/// The rank's longest wait, or null.
const v1::LaneReport* LongestWait(const GroupState& state, int rank) {
  const v1::LaneReport* longest = nullptr;
  for (int lane = 0; lane < kLanes; ++lane) {
    const v1::LaneReport* wait = WaitOf(state, rank, lane);
    if (wait && (!longest || wait->waited_ms() > longest->waited_ms())) longest = wait;
  }
  return longest;
}

/// Whether `chain` leads back to `rank`, through waits that have all reached the timeout.
bool IsDeadlock(const GroupState& state, int rank, const std::vector<int>& chain, absl::Time now) {
  return chain.back() == rank && std::ranges::all_of(chain, [&](int other) {
           const v1::LaneReport* wait = LongestWait(state, other);
           return IsFresh(state, other, now) && wait->waited_ms() >= state.rank(rank).timeout_ms();
         });
}

/// Whether the rank has not been blocked on a peer for at least `time`.
bool IsIdle(const GroupState& state, int peer, absl::Duration time) {
  return LongestWait(state, peer) == nullptr &&
         absl::Milliseconds(state.rank(peer).idle_ms()) + kIdleTick >= time;
}

/// Whether the rank has been stopped for at least `time`, and is still active and not accused.
bool IsStoppedFor(const GroupState& state, int rank, absl::Duration time) {
  return state.stopped(rank) && state.active(rank) && state.accusation(rank) == nullptr &&
         absl::Milliseconds(state.rank(rank).stopped_ms()) + kIdleTick >= time;
}

/// Whether `other` has not posted the operation in which `rank` waits.
bool IsBehind(const GroupState& state, int other, int rank, int lane) {
  const uint64_t ours = LaneOf(state, rank, lane).posted();
  const uint64_t theirs = LaneOf(state, other, lane).posted();
  if (ours == 0 || IsPipe(ours) || IsPipe(theirs) || state.silent(other)) return false;
  return theirs == 0 || ProgressSequence(theirs) < ProgressSequence(ours);
}

absl::Time StartOf(const GroupState& state, int rank, int lane, absl::Time now) {
  return now - LatenessOf(state, rank, lane);
}

/// The group's longest wait. Judge() must decide before that wait's kernel gives up by itself.
absl::Duration LongestLateness(const GroupState& state) {
  int64_t longest_ms = 0;
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (const v1::LaneReport* wait = LongestWait(state, rank))
      longest_ms = std::max(longest_ms, wait->waited_ms());
  }
  return absl::Milliseconds(longest_ms);
}

bool Regroups(const GroupState& state, int rank, int lane, absl::Time now) {
  return state.masks() && state.table().terms().regroup_ms() > 0 && state.last_loss() &&
         !IsPipe(LaneOf(state, rank, lane).posted()) &&
         StartOf(state, rank, lane, now) < state.last_loss()->until + kAftermath;
}

std::optional<v1::Finding> JudgeTimeout(const GroupState& state, int rank, int lane,
                                        absl::Time now) {
  const v1::LaneReport* wait = WaitOf(state, rank, lane);
  const int64_t timeout_ms = state.rank(rank).timeout_ms();
  const absl::Duration timeout = absl::Milliseconds(timeout_ms);
  if (LatenessOf(state, rank, lane) < timeout) return std::nullopt;
  const int peer = wait->waiting_for();
  const auto blame = [&](Cause cause, int culprit, const std::string& detail) {
    return MakeFinding(Revocation::For(cause, culprit, rank, timeout_ms * 1'000'000), detail);
  };
  if (const auto& silence = state.contact(state.site_of(peer)).silence) {
    return blame(
        Cause::kTimeout, peer,
        absl::StrCat("the daemon of ", state.Name(peer), " does not answer: ", silence->why));
  }
  if (!IsFresh(state, peer, now)) return std::nullopt;

  const v1::LaneReport& theirs = LaneOf(state, peer, lane);
  const bool remote = state.node_of(peer) != state.node_of(rank);
  const std::vector<int> chain = ChainOf(state, rank, lane);
  const bool deadlock = IsDeadlock(state, rank, chain, now);
  const bool same_operation = theirs.posted() == wait->posted() && !IsPipe(wait->posted());
  if (IsUndelivered(state, rank, lane) || (deadlock && remote && same_operation)) {
    for (const int end : {rank, peer}) {
      if (!state.rank(end).engine_stopped()) continue;
      return blame(Cause::kEngineSilent, end, "the engine of " + state.Name(end) + " is stopped");
    }
    return blame(Cause::kLinkDown, peer,
                 absl::StrFormat("%s has sent its part of %s, which has not reached %s over %s",
                                 state.Name(peer), NameOperation(wait->posted()), state.Name(rank),
                                 state.table().transport()));
  }
  const std::string last = absl::StrFormat("the last operation of rank %d on lane %d was %s", peer,
                                           lane, NameOperation(theirs.posted()));
  // A cycle of waits within one operation means a failed link, which another wait will blame.
  // Across operations it means a wrong order, unless a link or an engine is starving a relay.
  const auto starved = [&](int other) {
    return state.rank(other).engine_stopped() || state.accusation(other) != nullptr ||
           (WaitOf(state, other, lane) != nullptr && IsUndelivered(state, other, lane));
  };
  if (deadlock && !same_operation && rank == std::ranges::min(chain) &&
      std::ranges::none_of(chain, starved)) {
    return blame(
        Cause::kTimeout, peer,
        last +
            ", and it waits in turn: the ranks have issued their operations in different orders");
  }
  if (!IsIdle(state, peer, timeout)) return std::nullopt;
  if (state.stopped(peer))
    return blame(Cause::kTimeout, peer, last + ", and its worker is stopped");
  if (state.rank(peer).engine_stopped())
    return blame(Cause::kTimeout, peer, last + ", and its engine is stopped");

  // Blame a stopped rank first, and give a peer that it may have blocked time to catch up.
  if (const auto& stop = state.last_stop();
      stop && stop->rank != peer && StartOf(state, rank, lane, now) >= stop->since - kLead) {
    if (IsStoppedFor(state, stop->rank, timeout) && IsFresh(state, stop->rank, now)) {
      return blame(Cause::kTimeout, stop->rank,
                   absl::StrCat("its worker is stopped, and so may hold up rank ", peer));
    }
    if (now - stop->until < timeout / 2 && LongestLateness(state) < 2 * timeout)
      return std::nullopt;
  }
  v1::Finding finding = blame(Cause::kTimeout, peer, last);
  if (const std::optional<int> culprit = HinderedBy(state, rank, lane, now);
      culprit && state.masks())
    MarkBystander(state, *culprit, finding);
  return finding;
}

/// Judges a wait that follows the loss of a rank, before the timeout has run out.
std::optional<v1::Finding> JudgeAftermath(const GroupState& state, int rank, int lane,
                                          absl::Time now) {
  if (!state.last_loss()) return std::nullopt;
  const int lost = state.last_loss()->rank;
  if (!state.masks()) {
    // If the dead rank never posted this operation, fail now. The kernel waits for its peers one by
    // one, and may not have reached that rank yet.
    if (state.rank(lost).absence() != v1::ABSENCE_WORKER_LOST || !IsBehind(state, lost, rank, lane))
      return std::nullopt;
    return MakeFinding(Revocation::For(Cause::kPeerLeft, lost, rank),
                       absl::StrCat("rank ", lost, ": ", ExplainAbsence(state, lost)));
  }
  const int peer = WaitOf(state, rank, lane)->waiting_for();
  const absl::Duration regroup = absl::Milliseconds(state.table().terms().regroup_ms());
  if (!Regroups(state, rank, lane, now) || !IsFresh(state, peer, now) || state.silent(peer) ||
      std::min(LatenessOf(state, rank, lane), now - state.last_loss()->until) < regroup ||
      !IsIdle(state, peer, regroup) || IsUndelivered(state, rank, lane)) {
    return std::nullopt;
  }
  v1::Finding finding = MakeFinding(
      Revocation::For(Cause::kMasked, peer, rank),
      absl::StrFormat("it is set aside until the next reset, as rank %d has waited %s for it", rank,
                      absl::FormatDuration(regroup)));
  MarkBystander(state, lost, finding);
  return finding;
}

}  // namespace

const v1::LaneReport* WaitOf(const GroupState& state, int rank, int lane) {
  const v1::LaneReport& report = LaneOf(state, rank, lane);
  return report.has_waiting_for() && state.active(rank) ? &report : nullptr;
}

std::vector<int> ChainOf(const GroupState& state, int rank, int lane) {
  std::vector<int> chain;
  std::set<int> seen = {rank};
  for (const v1::LaneReport* wait = WaitOf(state, rank, lane); wait != nullptr;
       wait = LongestWait(state, chain.back())) {
    chain.push_back(wait->waiting_for());
    if (!seen.insert(chain.back()).second || state.silent(chain.back())) break;
  }
  return chain;
}

bool IsUndelivered(const GroupState& state, int rank, int lane) {
  const v1::LaneReport& wait = LaneOf(state, rank, lane);
  const v1::LaneReport& theirs = LaneOf(state, wait.waiting_for(), lane);
  return state.node_of(wait.waiting_for()) != state.node_of(rank) && !IsPipe(wait.posted()) &&
         theirs.finished() != 0 && !IsPipe(theirs.finished()) &&
         ProgressSequence(theirs.finished()) >= ProgressSequence(wait.posted()) &&
         theirs.finished_ms() >= wait.waited_ms() / 2;
}

absl::Duration LatenessOf(const GroupState& state, int rank, int lane) {
  const v1::LaneReport& wait = LaneOf(state, rank, lane);
  const bool behind = IsBehind(state, wait.waiting_for(), rank, lane);
  return absl::Milliseconds(std::max(wait.waited_ms(), behind ? wait.held_ms() : 0));
}

std::optional<int> HinderedBy(const GroupState& state, int rank, int lane, absl::Time now) {
  const int peer = LaneOf(state, rank, lane).waiting_for();
  if (state.stopped(peer) || state.rank(peer).engine_stopped() || state.silent(peer) ||
      state.gone(peer)) {
    return std::nullopt;
  }
  const absl::Time start = StartOf(state, rank, lane, now);
  for (const auto& setback : {state.last_stop(), state.last_loss()}) {
    if (!setback || start < setback->since - kLead || start >= setback->until + kAftermath)
      continue;
    // Only a stopped or dead rank counts: of two merely late ranks, either may block the other.
    if (state.stopped(setback->rank) || IsDeath(state.rank(setback->rank).absence()))
      return setback->rank;
  }
  return std::nullopt;
}

absl::Duration PatienceOf(const GroupState& state, int rank, int lane, absl::Time now) {
  const int64_t timeout_ms = state.rank(rank).timeout_ms();
  return absl::Milliseconds(Regroups(state, rank, lane, now)
                                ? std::min(timeout_ms, state.table().terms().regroup_ms())
                                : timeout_ms);
}

std::optional<v1::Finding> Judge(const GroupState& state, int rank, int lane, absl::Time now) {
  const v1::LaneReport* wait = WaitOf(state, rank, lane);
  if (wait == nullptr) return std::nullopt;
  const int peer = wait->waiting_for();
  if (state.gone(peer) || state.accusation(peer) != nullptr) return std::nullopt;
  std::optional<v1::Finding> finding = JudgeTimeout(state, rank, lane, now);
  return finding ? finding : JudgeAftermath(state, rank, lane, now);
}

Resolution ResolveComplaints(const GroupState& state) {
  std::vector<v1::Finding> links;
  for (int site = 0; site < state.sites(); ++site) {
    std::ranges::copy(state.contact(site).complaints, std::back_inserter(links));
  }
  if (links.empty()) return {};
  // A site that has lost links to several others is at fault. Otherwise, of two sites, the one with
  // fewer ranks on the failed links is. Choosing link by link would mask ranks of both.
  std::map<std::pair<int, int>, std::set<int>> involved;
  std::map<int, std::set<int>> sites_lost;
  for (const v1::Finding& link : links) {
    const int ends[] = {FaultOf(link).rank, static_cast<int>(FaultOf(link).subject)};
    for (const int i : {0, 1}) {
      const int site = state.site_of(ends[i]);
      const int other = state.site_of(ends[1 - i]);
      involved[{site, other}].insert(ends[i]);
      sites_lost[site].insert(other);
    }
  }
  // A cut between two nodes takes several rounds of complaints. Later rounds blame the same site.
  std::map<std::pair<int, int>, int> masked_for;
  for (const auto& [rank, finding] : state.findings()) {
    const Fault fault = FaultOf(finding);
    if (fault.cause != Cause::kLinkDown || !InRange(fault.subject, state.ranks())) continue;
    ++masked_for[{state.site_of(rank), state.site_of(static_cast<int>(fault.subject))}];
  }
  const auto evidence = [&](int rank, int other) {
    const int site = state.site_of(rank);
    return std::tuple(state.rank(rank).engine_stopped(), sites_lost[site].size(),
                      masked_for[{site, state.site_of(other)}]);
  };
  const auto guilt = [&](int rank, int other) {
    const size_t spared = involved[{state.site_of(other), state.site_of(rank)}].size();
    return std::tuple(evidence(rank, other), spared, rank);
  };

  Resolution resolution;
  std::set<int> masked;
  const auto out = [&](int rank) {
    return state.gone(rank) || state.accusation(rank) != nullptr || masked.contains(rank);
  };
  for (const v1::Finding& link : links) {
    int culprit = FaultOf(link).rank;
    int other = static_cast<int>(FaultOf(link).subject);
    if (out(culprit) || out(other)) continue;
    if (guilt(other, culprit) > guilt(culprit, other)) std::swap(culprit, other);
    masked.insert(culprit);
    resolution.doubtful |=
        state.sites() > 2 && evidence(culprit, other) == evidence(other, culprit);
    resolution.findings.push_back(
        MakeFinding(Revocation::For(Cause::kLinkDown, culprit, other), link.detail()));
  }
  return resolution;
}

}  // namespace expertd
