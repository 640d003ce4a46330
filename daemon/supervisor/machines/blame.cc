#include "daemon/supervisor/machines/blame.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/host/failures.h"

namespace expertd {
namespace {

/// A report that is older than this is no evidence against a rank.
constexpr absl::Duration kFresh = absl::Milliseconds(200);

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

/// Whether `chain` leads back to `rank`, by waits that have all lasted too long.
bool IsDeadlock(const GroupState& state, int rank, const std::vector<int>& chain, absl::Time now) {
  return chain.back() == rank && std::ranges::all_of(chain, [&](int other) {
           const v1::LaneReport* wait = LongestWait(state, other);
           return IsFresh(state, other, now) && wait->waited_ms() >= state.rank(rank).timeout_ms();
         });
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

std::optional<v1::Finding> Judge(const GroupState& state, int rank, int lane, absl::Time now) {
  const v1::LaneReport* wait = WaitOf(state, rank, lane);
  const int64_t timeout_ms = state.rank(rank).timeout_ms();
  if (wait == nullptr || wait->waited_ms() < timeout_ms) return std::nullopt;
  const int peer = wait->waiting_for();
  if (state.gone(peer) || state.accusation(peer) != nullptr) return std::nullopt;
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
  // Ranks in one operation wait in a circle only by way of a link, which another wait will blame.
  // So do ranks in different ones, by way of a relay that a link or an engine keeps waiting.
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
  const int64_t idle_ms = state.rank(peer).idle_ms();
  if (LongestWait(state, peer) != nullptr ||
      idle_ms + absl::ToInt64Milliseconds(kIdleTick) < timeout_ms) {
    return std::nullopt;
  }
  return blame(Cause::kTimeout, peer,
               last + (state.rank(peer).engine_stopped() ? ", and its engine is stopped" : ""));
}

Resolution ResolveComplaints(const GroupState& state) {
  std::vector<v1::Finding> links;
  for (int site = 0; site < state.sites(); ++site) {
    std::ranges::copy(state.contact(site).complaints, std::back_inserter(links));
  }
  if (links.empty()) return {};
  // A site that has lost several others is at fault. Otherwise, of two sites, that is at fault
  // which has fewer ranks in their failed links. A choice for each link would cost ranks of both.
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
  // A cut between two nodes takes several rounds of complaints, which keep to the first one's
  // choice.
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
