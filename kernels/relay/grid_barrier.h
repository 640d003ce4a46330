// The grid barriers of a relayed group. Block 0 is the leader: it alone signals and waits for other
// ranks, so that the whole grid has one view of who is missing.
#pragma once

#include "kernels/protocol/mask.h"
#include "kernels/relay/context.h"

namespace expertd {

/// Ends a wait with a block barrier. If any thread has `given_up`, the whole block becomes broken.
template <class Context>
EXPERTD_HD void Settle(Context& c, Revocation given_up) {
  if (given_up) c.Fail(given_up.fault());
  c.broken |= c.team.SyncAny(static_cast<bool>(given_up));
}

// The waits are not inlined: there are dozens of calls, and each would be a copy of Await().

/// Waits for another block, or for the abort word, since a block that is broken never arrives.
template <class Team>
EXPERTD_COLD Revocation AwaitBlock(Team team, const View& view, int lane, const uint64_t& word,
                                   uint64_t barrier) {
  Revocation revoked;
  const Revocation given_up = Await(team, view, lane, -1, [&] {
    revoked.word = LoadRelaxed(view.control(view.rank).revocation);
    return LoadAcquire<Scope::kGpu>(word) >= barrier || revoked;
  });
  return given_up ? given_up : revoked;
}

/// The number of grid barriers that the lane has passed. A relayed group has no zero-copy calls, so
/// their counter is free for this.
template <class Context>
EXPERTD_HD uint64_t& GridBarriers(Context& c) {
  return c.state.zero_copy_calls;
}

/// Makes all blocks' writes visible to the leader, which alone waits. Returns whether this block
/// leads and can go on.
template <class Context>
EXPERTD_HD bool GridArrive(Context& c) {
  if (c.broken) return false;
  c.team.DrainRows();
  c.team.Sync();
  const uint64_t barrier = ++GridBarriers(c);
  uint64_t* arrived = c.relay_lane(c.rank()).arrived;
  if (!c.leads()) {
    if (c.team.thread() == 0) StoreRelease<Scope::kGpu>(arrived[c.team.block()], barrier);
    return false;
  }
  Revocation given_up;
  ForEach(c.team, c.team.blocks() - 1, [&](int i) {
    if (!given_up) given_up = AwaitBlock(c.team, c.view, c.command.lane, arrived[i + 1], barrier);
  });
  Settle(c, given_up);
  return !c.broken;
}

/// Makes all that the leader has written or seen visible to the grid. Returns whether the block can
/// go on.
template <class Context>
EXPERTD_HD bool GridRelease(Context& c) {
  if (c.broken) return false;
  const uint64_t barrier = ++GridBarriers(c);
  uint64_t& released = c.relay_lane(c.rank()).released;
  Revocation given_up;
  if (c.leads()) c.team.Sync();
  if (c.team.thread() == 0) {
    if (c.leads()) StoreRelease<Scope::kGpu>(released, barrier);
    if (!c.leads()) given_up = AwaitBlock(c.team, c.view, c.command.lane, released, barrier);
  }
  Settle(c, given_up);
  c.team.FenceRows();
  return !c.broken;
}

/// One of the leader's threads waits until the signal of `source` has reached `value`. It polls its
/// own signal if `via` is the source, and else the copy that the relay `via` forwards. If the
/// source is gone, the lane goes without it, which the other blocks see after the next release.
template <class Team, class Port>
EXPERTD_COLD Revocation AwaitSource(Team team, Port& port, const View& view, int lane, Signal kind,
                                    int source, int via, uint64_t value) {
  const Revocation given_up = Await(team, view, lane, via, [&] {
    return (via == source ? LoadSignal(port, view, lane, kind, source)
                          : LoadAcquire(view.control(via).relay[lane].landed[source])) >= value;
  });
  if (!given_up || LoadRevocation(view)) return given_up;
  MaskSource(view, lane, source);
  return {};
}

/// Has the leader call act(kind, rank), which returns a Revocation, for each of kKinds kinds of
/// send and each rank that is not missing. Each send ends in a system fence of 2 to 4 microseconds,
/// and divergent threads run theirs serially. So a warp gets one kind of send, either to ranks of
/// this node or to the others.
template <int kKinds, class Context, class Act>
EXPERTD_HD void SendToRanks(Context& c, Act act) {
  if (!c.leads() || c.broken) return;
  constexpr int kWays = 2 * kKinds;
  Revocation given_up;
  EXPERTD_ROLLED
  for (int turn = c.team.warp(); !given_up; turn += c.team.warps()) {
    const int rank = turn / kWays * c.team.warp_size() + c.team.lane_id();
    if (rank >= c.ranks()) break;
    if (c.view.is_local(rank) == (turn % 2 != 0) && !c.lacks(rank))
      given_up = act(turn % kWays / 2, rank);
  }
  Settle(c, given_up);
}

/// SendToRanks() for one kind of send or wait: act(rank).
template <class Context, class Act>
EXPERTD_HD void ForEachPresent(Context& c, Act act) {
  SendToRanks<1>(c, [&](int, int rank) { return act(rank); });
}

}  // namespace expertd
