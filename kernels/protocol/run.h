// Runs one command on a team. Every placement and every backend calls Run().
#pragma once

#include "kernels/protocol/combine.h"
#include "kernels/protocol/dispatch.h"
#include "kernels/protocol/pipe.h"

namespace expertd {

EXPERTD_HD LaneState LoadLaneState(const LaneState& state) {
  return {LoadRelaxed<Scope::kGpu>(state.sequence), LoadRelaxed<Scope::kGpu>(state.step),
          LoadRelaxed<Scope::kGpu>(state.loans), LoadRelaxed<Scope::kGpu>(state.half_done)};
}

EXPERTD_HD void StoreLaneState(LaneState& to, const LaneState& state) {
  StoreRelaxed<Scope::kGpu>(to.sequence, state.sequence);
  StoreRelaxed<Scope::kGpu>(to.step, state.step);
  StoreRelaxed<Scope::kGpu>(to.loans, state.loans);
  StoreRelaxed<Scope::kGpu>(to.half_done, state.half_done);
}

/// What keeps the lane from taking the command at all.
template <class Context>
EXPERTD_HD Fault FaultOfLane(const Context& c, Revocation revoked) {
  if (revoked) return revoked.fault();
  if (FollowsFailedCount(c)) return {Cause::kCountFailed};
  if (c.state.half_done != 0 && c.sends()) return {Cause::kReceiveMissing};
  if (c.state.half_done == 0 && !c.sends()) return {Cause::kSendMissing};
  return {};
}

/// What every collective operation does around operate(), which returns what Dispatch() does.
template <class Context, class Operate>
EXPERTD_HD void RunCollective(Context& c, Operate operate) {
  auto& team = c.team;
  const View& view = c.view;
  const Revocation revoked{LoadRelaxed(view.control(view.rank).revocation)};
  PrefetchRouting(c);
  BeginRecord(team, view, c.command.lane, c.block.record);
  if (team.thread() == 0) c.block.fault_claimed = 0;
  const Fault refusal = FaultOfLane(c, revoked);
  // A revocation may arrive between two threads' loads. Those that saw it know why.
  const bool refused = team.SyncAny(static_cast<bool>(refusal));
  if (refusal) c.Fail(refusal);

  const bool dispatches = c.op() == Op::kDispatch || c.op() == Op::kCount;
  int most_tokens = 0;
  if (!EXPERTD_RARELY(refused)) {
    most_tokens = operate();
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
    if (dispatches && c.receives()) CloseDispatch(c, verdict.succeeded, most_tokens);
    if (c.op() == Op::kCombine && c.receives() && EXPERTD_RARELY(!verdict.succeeded))
      PoisonCombine(c);
    c.state.half_done = c.receives() ? 0 : 1;
    if (c.receives()) ++c.state.sequence;
    if (!refused && team.thread() == 0) StoreLaneState(c.lane(c.rank()).state, c.state);
  }
  team.DrainRows();
}

/// `command` has passed the checks, and its buffers are addresses. All blocks of the team must be
/// able to run at the same time.
template <Path kPath, class Team>
EXPERTD_HD void RunOnPath(Team& team, const View& view, const Command& command,
                          const Geometry& geometry, BlockState& block) {
  if (kPath == Path::kGeneral && command.op == Op::kPing) return;
  const LaneState& state = view.control(view.rank).lanes[command.lane].state;
  ThreadContext<Team, kPath> c{team, view, command, geometry, block, LoadLaneState(state)};
  if constexpr (kPath == Path::kGeneral) {
    if (EXPERTD_RARELY(IsPipe(command.op))) return RunPipe(c, NoPort());
  }
  RunCollective(c, [&]() EXPERTD_INLINED {
    const bool dispatches = c.op() == Op::kDispatch || c.op() == Op::kCount;
    const int most_tokens = dispatches ? Dispatch(c) : 0;
    if (c.op() == Op::kCombine) Combine(c);
    if (c.op() == Op::kBarrier) Barrier(c);
    ReturnLoans(c);
    AwaitCredits(c);
    return most_tokens;
  });
}

template <class Team>
EXPERTD_HD void Run(Team& team, const View& view, const Command& command, const Geometry& geometry,
                    BlockState& block) {
  switch (geometry.path) {
    case Path::kDecodeDispatch:
      return RunOnPath<Path::kDecodeDispatch>(team, view, command, geometry, block);
    case Path::kDecodeCombine:
      return RunOnPath<Path::kDecodeCombine>(team, view, command, geometry, block);
    case Path::kGeneral: return RunOnPath<Path::kGeneral>(team, view, command, geometry, block);
  }
}

}  // namespace expertd
