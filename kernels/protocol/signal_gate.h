// The gate: one block that holds the worker's stream until all rows of a combine are signalled. It
// precedes a combine that cannot send rows as they come, so that combine can ignore the signals.
#pragma once

#include "kernels/protocol/run.h"
#include "kernels/protocol/signals.h"

namespace expertd {

/// The gate's shared memory.
struct GateState {
  uint32_t fault_claimed;
  Fault fault;
  int32_t starts[kMaxRanks + 1];
  /// By local expert: where the rows that the handle names end.
  uint32_t ends[kMaxExperts];
};

/// Fills in GateState::ends, which starts as zeros. Rows out of range are left for the combine.
template <class Context>
EXPERTD_HD void FindUsedRows(Context& c) {
  const Received* received = InHandle<Received>(c, c.geometry.handle.received);
  const int topk = c.shape().topk;
  ForEach(c.team, c.block.starts[c.ranks()], [&](int entry) {
    for (int k = 0; k < topk; ++k) {
      const int row = received[int64_t{entry} * topk + k].row;
      if (!InRange(row, c.geometry.rows)) continue;
      BlockMax(c.block.ends[row / c.geometry.capacity], row % c.geometry.capacity + 1);
    }
  });
  c.team.Sync();
}

/// `command` is a checked combine of the expert layout that sends, and its buffers are addresses.
template <class Team>
EXPERTD_HD void RunGate(Team& team, const View& view, const Command& command,
                        const Geometry& geometry, const RowSignals& signals, GateState& state) {
  LaneState& lane = view.control(view.rank).lanes[command.lane].state;
  ThreadContext<Team, GateState> c{team, view, command, geometry, state, LoadLaneState(lane)};
  const int experts = geometry.experts.count(view.rank);
  if (team.thread() == 0) state.fault_claimed = 0;
  ForEach(team, experts, [&](int expert) { state.ends[expert] = 0; });
  // With a bad handle or a lane that is not ready, signals may never come. The combine that follows
  // reports the cause.
  if (LoadStarts(c, *InHandle<HandleHeader>(c, 0)) || c.state.awaits != Awaits::kAnything) return;
  FindUsedRows(c);
  SignalWait wait(signals, team.Now());
  ForEach(team, experts, [&](int expert) {
    int signal = expert * signals.of_expert;
    const int end = signal + CeilDiv(static_cast<int>(state.ends[expert]), signals.rows);
    if (c.failed) return;
    wait.While(c, [&] {
      while (signal < end && signals.HasCome(signal)) ++signal;
      return signal < end ? signal : -1;
    });
  });
  if (!EXPERTD_RARELY(team.SyncAny(c.failed)) || team.thread() != 0) return;
  PostFailure(view, {state.fault, command.op, command.lane, c.state.sequence});
  // The lane then refuses the command, which would otherwise send rows that are not complete.
  StoreRelaxed<Scope::kGpu>(lane.awaits, Awaits::kReset);
}

}  // namespace expertd
