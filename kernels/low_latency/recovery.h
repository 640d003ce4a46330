// What the closing block does, alone, after a step in which any block has had trouble. All other
// blocks have ended by then, so nothing here needs a meeting, and none of it needs to be fast.
#pragma once

#include "kernels/low_latency/combine_receive.h"
#include "kernels/low_latency/dispatch_receive.h"

namespace expertd::low_latency {

/// One block of a team, as a grid of its own.
template <class Team>
struct Alone : Team {
  EXPERTD_HD static int block() { return 0; }
  EXPERTD_HD static int blocks() { return 1; }
};

/// Waits until nothing of this step is on its way from any source. A source has then failed the
/// step too, unless it saw no fault because it has masked the rank that had it, and has gone on.
template <class Context>
EXPERTD_HD bool AwaitSilence(Context& c) {
  const LaneControl& lane = c.lane(c.rank());
  const uint64_t next = c.state.step + 1;
  return AwaitRanks(c, [&](int source) {
    return HasPublished(c, source) ||
           LoadAcquire(lane.openings[next % kDepth][source]) >= Opening::WordOf(next) ||
           LoadAcquire(lane.flags[next % kDepth][source]) >= FlagAfter(next) ||
           LoadAcquire(lane.weight_flags[source]) > next;
  });
}

/// Finds in the Headers why the step has failed.
template <class Context>
EXPERTD_HD void FailAsHeadersSay(Context& c) {
  int absent = -1;
  EXPERTD_ROLLED
  for (int source = 0; source < c.ranks(); ++source) {
    const Header& header = *At<Header>(c.slot_from(source), 0);
    if (c.lacks(source)) absent = source;
    if (c.lacks(source) || LoadAcquire(c.flag_from(source)) < FlagAfter(c.state.step)) continue;
    if (const Fault fault = FaultInHeader(c, source, header)) return c.Fail(fault);
  }
  absent >= 0 ? c.Fail({Cause::kPeerMasked, absent}) : FailCorrupt(c, c.rank());
}

/// Fails a step as the high-throughput protocol does, with a Header and a flag, so that ranks of
/// both protocols hear the same reason and stay in step. Then it empties the inboxes. `fault` is
/// what is wrong with this rank's handle.
template <class Context>
EXPERTD_HD void FailStep(Context& c, const Fault& fault) {
  auto& team = c.team;
  // A rank that has opened the step with a fault has written its Headers then.
  const uint64_t own = LoadRelaxed(c.lane(c.rank()).openings[c.state.step % kDepth][c.rank()]);
  if ((own & Form::kPresent) != 0) {
    ForEach(team, c.ranks(), [&](int reader) {
      if (!c.lacks(reader)) WriteHeader(c, reader, {Where::kInbox}, fault);
    });
  }
  RaiseFlagsTo(c, FlagAfter(c.state.step));
  if (!AwaitSilence(c)) return;
  if (team.thread() == 0) FailAsHeadersSay(c);
  ForEach(team, c.ranks(), [&](int source) {
    const bool published = !c.lacks(source) && HasPublished(c, source);
    if (published && At<Header>(c.slot_from(source), 0)->extent.where == Where::kLent) {
      AddRelease(c.lane(source).credits[c.rank()], kWhole);
    }
  });
  EXPERTD_ROLLED
  for (int source = 0; source < c.ranks(); ++source) ClearMarkedRows(c, source);
}

/// Receives the step again without the sources that have been dropped. Every unit of the others has
/// been taken, and Run::Open() has kept it in the slot.
template <Op kOp, class Team>
EXPERTD_HD void Replay(const ThreadContext<Team, Shared>& base) {
  Context<Team, kOp, true> c{base, base.command, true};
  if constexpr (kOp == Op::kDispatch) {
    ReceiveDispatch(c);
  } else {
    ReportOnIds(c);
    ReceiveCombine(c);
  }
}

/// `trouble` is that of all blocks, and `failed` whether any has posted a failure. `masked` is
/// whether this thread has seen on the board that the rank is. Returns whether the operation has
/// succeeded after all; if not, its results are marked.
template <Op kOp, class Team>
EXPERTD_COLD bool Recover(Team grid, const View& view, const Command& command,
                          const Geometry& geometry, Shared& shared, uint32_t trouble, bool failed,
                          bool masked) {
  Alone<Team> team{grid};
  ThreadContext<Alone<Team>, Shared> c{
      team, view, command, geometry, shared, view.control(view.rank).lanes[command.lane].state};
  if (team.thread() == 0 && c.receives()) {
    const uint64_t& settled = c.lane(c.rank()).settled;
    Await(team, view, command.lane, -1, [&] { return LoadAcquire<Scope::kGpu>(settled) == 0; });
  }
  const bool broken = team.SyncAny(masked || LoadRevocation(view));
  if (team.thread() == 0) shared.fault_claimed = shared.trouble = shared.most_tokens = 0;
  if (!broken && (trouble & Trouble::kDropped) != 0) {
    ForEach(team, c.ranks(), [&](int source) {
      if (c.lacks(source)) MaskSource(view, command.lane, source);
    });
  }
  team.Sync();

  HandleHeader handle;
  const Fault fault = kOp == Op::kCombine ? OpenHandle(c, handle) : Fault{};
  if (broken) {
    const Revocation masks = Revocation::For(Cause::kMasked, c.rank(), c.rank());
    if (masked) Revoke(view, masks);
    team.Sync();
    c.Fail(LoadRevocation(view).fault());
  } else if ((trouble & Trouble::kDisagreed) != 0) {
    FailStep(c, fault);
  } else if ((trouble & Trouble::kUnsound) != 0 && !failed) {
    FailCorrupt(c, static_cast<int>(LoadRelaxed<Scope::kGpu>(c.lane(c.rank()).unsound)));
  } else if ((trouble & Trouble::kDropped) != 0 && !failed) {
    Replay<kOp>(c);
    trouble |= Trouble::kReadSlot;
  }
  team.DrainRows();
  team.Sync();
  const bool fails = shared.fault_claimed != 0;
  if (fails && !failed && team.thread() == 0) {
    PostFailure(view, {shared.fault, kOp, command.lane, c.state.sequence});
  }
  bool succeeded = !failed && !fails;
  if ((trouble & Trouble::kReadSlot) != 0) succeeded = CheckStillMember(c, succeeded);
  if (succeeded || !c.receives()) return succeeded;
  if constexpr (kOp == Op::kDispatch) {
    PadOutIds(c, 0);
    CloseDispatch(c, Totals::Of(c), false, 0);
  } else {
    PoisonCombine(c);
  }
  return false;
}

}  // namespace expertd::low_latency
