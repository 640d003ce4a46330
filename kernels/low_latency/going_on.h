// Whether a persistent kernel goes on from a send half to the receive half, before the worker has
// asked for that.
//
// If the peers are on time, the operation ends while the worker computes, and its hook only waits.
// But a kernel must not hold the rank's SMs for a late peer: the worker wants them, and the peer
// may be waiting for work that needs them. So the kernel then stops, as a send half does.
//
// All blocks must decide alike. A block that has seen every opening goes on and tells nobody. A
// block that times out counts itself in LaneControl::impatient and keeps polling. It stops if that
// count reaches all blocks, and removes itself from the count if the openings come first.
#pragma once

#include "kernels/low_latency/sources.h"
#include "kernels/protocol/finish.h"

namespace expertd::low_latency {

/// About twice the cost of parking and waking the kernel.
constexpr uint64_t kPatienceForPeersNs = 15'000;

/// Whether the sources that this thread looks after have opened the step.
template <class Context>
EXPERTD_HD bool SeesOpenings(Context& c) {
  bool open = true;
  ForEach(c.team, c.ranks(), [&](int source) { open &= IsOpen(c, LoadOpening(c, source)); });
  return open;
}

/// One thread of an impatient block calls this, and learns whether the block goes on after all.
template <class Team>
EXPERTD_COLD bool SettleImpatience(Team team) {
  auto c = ContextOf(team);
  uint64_t& word = c.control().impatient;
  const uint64_t none = (c.state.step + 1) * 2 * kMaxSms;
  const uint64_t all = none + team.blocks();
  uint64_t count = LoadRelaxed<Scope::kGpu>(word);
  if (count < none) Replace<Scope::kGpu>(word, count, none);
  AddRelaxed<Scope::kGpu>(word, 1);
  bool goes_on = false;
  const Revocation given_up = Await(team, c.view, c.command.lane, -1, [&] {
    bool open = true;
    EXPERTD_ROLLED
    for (int source = 0; open && source < c.ranks(); ++source) {
      open = IsOpen(c, LoadOpening(c, source));
    }
    count = LoadRelaxed<Scope::kGpu>(word);
    goes_on = open && count != all && Replace<Scope::kGpu>(word, count, count - 1);
    return goes_on || count == all;
  });
  if (given_up) c.Fail(given_up.fault());
  return goes_on;
}

/// All threads call this once they have sent, and the whole grid gets the same answer.
template <class Context>
EXPERTD_HD bool GoesOn(Context& c) {
  auto& team = c.team;
  bool open = SeesOpenings(c);
  const bool waits = team.SyncAny(!open);
  Doorbell& doorbell = c.control().doorbells[kLowLatency];
  Advance(team, doorbell, ShareOfWhole(team.block(), team.blocks()) * Headway::kSent);
  if (EXPERTD_RARELY(!c.admitted())) return false;
  if (waits) {
    const uint64_t deadline = team.Now() + kPatienceForPeersNs;
    EXPERTD_ROLLED
    while (!open && team.Now() < deadline) open = SeesOpenings(c);
    if (EXPERTD_RARELY(team.SyncAny(!open)) &&
        !team.SyncAny(team.thread() == 0 && SettleImpatience(team))) {
      return false;
    }
  }
  if (team.block() == 0) Advance(team, doorbell, Headway::kGoesOn);
  return true;
}

}  // namespace expertd::low_latency
