// Runs one command on a team, by the high-throughput protocol.
#pragma once

#include "kernels/protocol/combine.h"
#include "kernels/protocol/dispatch.h"
#include "kernels/protocol/pipe.h"

namespace expertd {

EXPERTD_HD LaneState LoadLaneState(const LaneState& state) {
  return {LoadRelaxed<Scope::kGpu>(state.sequence), LoadRelaxed<Scope::kGpu>(state.step),
          LoadRelaxed<Scope::kGpu>(state.zero_copy_calls), LoadRelaxed<Scope::kGpu>(state.awaits)};
}

EXPERTD_HD void StoreLaneState(LaneState& to, const LaneState& state) {
  StoreRelaxed<Scope::kGpu>(to.sequence, state.sequence);
  StoreRelaxed<Scope::kGpu>(to.step, state.step);
  StoreRelaxed<Scope::kGpu>(to.zero_copy_calls, state.zero_copy_calls);
  StoreRelaxed<Scope::kGpu>(to.awaits, state.awaits);
}

/// What keeps the lane from taking the command at all.
template <class Context>
EXPERTD_HD Fault FaultOfLane(const Context& c, Revocation revoked) {
  if (revoked) return revoked.fault();
  if (FollowsFailedCount(c)) return {Cause::kCountFailed};
  if (c.state.awaits != Awaits::kAnything && c.sends()) return {Cause::kReceiveMissing};
  if (c.state.awaits != Awaits::kReceiveHalf && !c.sends()) return {Cause::kSendMissing};
  return {};
}

/// The start and end that all collectives share. operate() returns a dispatch's largest batch.
template <class Context, class Operate>
EXPERTD_HD void RunCollective(Context& c, Operate operate) {
  auto& team = c.team;
  const View& view = c.view;
  const Revocation revoked{LoadRelaxed(view.control(view.rank).revocation)};
  PrefetchRouting(c);
  BeginRecord(team, view, c.command.lane, c.block.record);
  if (team.thread() == 0) c.block.fault_claimed = 0;
  const Fault refusal = FaultOfLane(c, revoked);
  // The abort word may be set between two threads' loads, so the block votes. Threads that saw it
  // report the fault.
  const bool refused = team.SyncAny(static_cast<bool>(refusal));
  if (refusal) c.Fail(refusal);

  const bool dispatches = c.op() == Op::kDispatch || c.op() == Op::kCount;
  int largest_batch = 0;
  if (!EXPERTD_RARELY(refused)) {
    largest_batch = operate();
  } else if (dispatches && c.receives()) {
    PadOutIds(c, 0);
  }

  // A masked rank's sums may be wrong, and must not land on top of the poison.
  Verdict verdict = Finish(c, c.op() == Op::kCombine && EXPERTD_RARELY(c.masks()));
  if (verdict.last) verdict.succeeded = CheckStillMember(c, verdict.succeeded);
  if (verdict.first && verdict.succeeded && c.op() == Op::kDispatch && c.receives()) {
    RecordExperts(team, view, c.block.record, c.shape().experts, LocalExperts(c),
                  [&](int expert) { return RowsOfExpert(c, expert); });
  }
  if (verdict.last) {
    EndRecord(team, view, c.block.record, c.command.lane, c.state.sequence,
              {c.op(), c.command.phase, !verdict.succeeded, c.command.tokens});
    if (dispatches && c.receives()) CloseDispatch(c, TotalsOf(c), verdict.succeeded, largest_batch);
    if (c.op() == Op::kCombine && c.receives() && EXPERTD_RARELY(!verdict.succeeded))
      PoisonCombine(c);
    c.state.awaits = c.receives() ? Awaits::kAnything : Awaits::kReceiveHalf;
    if (EXPERTD_RARELY(!verdict.succeeded) && LoadRevocation(view)) c.state.awaits = Awaits::kReset;
    if (c.receives()) ++c.state.sequence;
    if (!refused && team.thread() == 0) StoreLaneState(c.lane(c.rank()).state, c.state);
  }
  team.DrainRows();
}

/// `command` has passed the checks, and its buffers are addresses. All blocks of the team must be
/// able to run at the same time.
template <class Team>
EXPERTD_HD void RunHighThroughput(Team& team, const View& view, const Command& command,
                                  const Geometry& geometry, BlockState& block) {
  if (command.op == Op::kPing) return;
  const LaneState& state = view.control(view.rank).lanes[command.lane].state;
  ThreadContext<Team> c{team, view, command, geometry, block, LoadLaneState(state)};
  if (EXPERTD_RARELY(IsPipe(command.op))) return RunPipe(c, NoPort());
  RunCollective(c, [&]() EXPERTD_INLINED {
    const bool dispatches = c.op() == Op::kDispatch || c.op() == Op::kCount;
    const int largest_batch = dispatches ? Dispatch(c) : 0;
    if (c.op() == Op::kCombine) Combine(c);
    if (c.op() == Op::kBarrier) Barrier(c);
    CreditZeroCopy(c);
    AwaitCredits(c);
    return largest_batch;
  });
}

}  // namespace expertd
