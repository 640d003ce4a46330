// What the closing block does, alone, after a step in which any block has had trouble. All other
// blocks have ended by then, so nothing here needs a grid barrier or has to be fast.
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

/// Whether the Header of `source` for this step is in its slot. The source is not masked.
template <class Context>
EXPERTD_HD bool HasHeader(const Context& c, int source) {
  if constexpr (kSpansNodes<Context>) {
    // The signal may be that of the next step, from a source that has not failed this one.
    return HasSignalled(c, source) && At<Header>(c.slot_from(source), 0)->step == Stamp(c);
  } else {
    return HasPublished(c, source);
  }
}

/// Tells the ranks of this node that its Header is there, as the group's other protocol does.
template <class Context>
EXPERTD_HD void AnnounceHeaders(Context& c) {
  if constexpr (kSpansNodes<Context>) {
    AnnounceOnce(c, [&](int reader) {
      if (!c.view.is_local(reader)) return;
      Deliver(c.team, c.team.port, c.view, {c.command.lane, reader}, Signal::kControlMessage,
              SignalAt(c.state.step, kSlotsFreeStage));
    });
  } else {
    RaiseFlagsTo(c, FlagAfter(c.state.step));
  }
}

/// Does a relay's duty for the sources that have taken the relay protocol: awaits their node
/// batches, which must not land on a later step, and passes the signals on to the node.
template <class Context>
EXPERTD_HD bool AwaitNodeBatches(Context& c) {
  return AwaitRanks(c, [&](int source) {
    if (c.view.is_local(source) || c.lacks(source) || !HasHeader(c, source)) return true;
    const ControlMessage& control_message = *At<ControlMessage>(c.slot_from(source), 0);
    const int chunks = control_message.chunks.through(kMaxChunks - 1);
    if (chunks == 0 || control_message.relay != c.rank()) return true;
    const uint64_t landed = SignalAt(c.state.step, chunks);
    if (LoadSignal(c.team.port, c.view, c.command.lane, Signal::kNodeBatch, source) < landed) {
      return false;
    }
    StoreRelease(c.view.control(c.rank()).relay[c.command.lane].landed[source], landed);
    return true;
  });
}

/// Waits until no source has data of this step in flight. Each source has then either failed the
/// step too, or begun the next step because it had masked the faulty rank and saw no fault.
template <class Context>
EXPERTD_HD bool AwaitSilence(Context& c) {
  const LaneControl& lane = c.lane(c.rank());
  const uint64_t next = c.state.step + 1;
  const bool silent = AwaitRanks(c, [&](int source) {
    if constexpr (kSpansNodes<Context>) {
      if (HasSignalled(c, source)) return true;
    }
    return HasPublished(c, source) ||
           LoadAcquire(lane.openings[next % kDepth][source]) >= Opening::WordOf(next) ||
           LoadAcquire(lane.flags[next % kDepth][source]) >= FlagAfter(next) ||
           LoadAcquire(lane.weight_flags[source]) > next;
  });
  if constexpr (kSpansNodes<Context>) return silent && AwaitNodeBatches(c);
  return silent;
}

/// Finds in the Headers why the step has failed.
template <class Context>
EXPERTD_HD void FailAsHeadersSay(Context& c) {
  int absent = -1;
  EXPERTD_ROLLED
  for (int source = 0; source < c.ranks(); ++source) {
    const Header& header = *At<Header>(c.slot_from(source), 0);
    if (c.lacks(source)) absent = source;
    if (c.lacks(source) || !HasHeader(c, source)) continue;
    if (const Fault fault = FaultInHeader(c, source, header)) return c.Fail(fault);
  }
  absent >= 0 ? c.Fail({Cause::kPeerMasked, absent}) : FailCorrupt(c, c.rank());
}

/// Fails a step as the group's other protocol does, with a Header and a flag or signal, so that
/// ranks of both hear the same reason and stay in step. Then it empties the inboxes.
template <class Context>
EXPERTD_HD void FailStep(Context& c) {
  auto& team = c.team;
  HandleHeader handle;
  const Fault fault = c.op() == Op::kCombine ? OpenHandle(c, handle) : Fault{};
  // A rank that opened the step with a fault has already written its Headers, and every message has
  // had one.
  const uint64_t own = LoadRelaxed(c.lane(c.rank()).openings[c.state.step % kDepth][c.rank()]);
  if ((own & Form::kPresent) != 0) {
    ForEach(team, c.ranks(), [&](int reader) {
      if (c.view.is_local(reader) && !c.lacks(reader)) WriteInboxHeader(c, reader, {}, fault);
    });
  }
  AnnounceHeaders(c);
  if (!AwaitSilence(c)) return;
  if (team.thread() == 0) FailAsHeadersSay(c);
  ForEach(team, c.ranks(), [&](int source) {
    const bool published = !c.lacks(source) && HasPublished(c, source);
    if (published && At<Header>(c.slot_from(source), 0)->extent.where == Where::kZeroCopy) {
      AddRelease(c.lane(source).credits[c.rank()], kWhole);
    }
  });
  EXPERTD_ROLLED
  for (int source = c.view.first_local(); c.view.is_local(source); ++source)
    ClearMarkedRows(c, source);
}

/// Receives the step again without the dropped sources. The first pass has taken every unit of the
/// other sources, and Release() has kept a copy in the slot.
template <Op kOp, class Context>
EXPERTD_HD void Replay(Context& c) {
  if constexpr (kOp == Op::kDispatch) {
    ClearTables(c);
    c.team.Sync();
    ReceiveDispatch(c, true);
  } else {
    ReceiveCombine(c, true);
  }
}

/// `trouble` has the Trouble bits of all blocks, and `failed` is whether any block has posted a
/// failure. Returns whether the operation has succeeded after all. If not, poisons its results.
template <Op kOp, class Team>
EXPERTD_HD bool Recover(Team grid, uint32_t trouble, bool failed) {
  Alone<Team> team{grid};
  auto c = ContextOf(team);
  Shared& shared = c.block;
  const View& view = c.view;
  const int lane = c.command.lane;
  const bool masked = shared.aborted != 0;
  if (team.thread() == 0 && c.receives()) {
    const uint64_t& settled = c.control().settled;
    Await(team, view, lane, -1, [&] { return LoadAcquire<Scope::kGpu>(settled) == 0; });
  }
  const bool broken = team.SyncAny(masked || LoadRevocation(view));
  if (team.thread() == 0)
    shared.fault_claimed = shared.trouble = shared.largest_batch = shared.unsound = 0;
  if (!broken && (trouble & Trouble::kDropped) != 0) {
    ForEach(team, c.ranks(), [&](int source) {
      if (LoadRelaxed(c.flag(source)) >= kMaskedFlag) MaskSource(view, lane, source);
    });
  }
  team.Sync();

  if (broken) {
    if (masked) Revoke(view, Revocation::For(Cause::kMasked, c.rank(), c.rank()));
    team.Sync();
    c.Fail(LoadRevocation(view).fault());
  } else if ((trouble & Trouble::kDisagreed) != 0) {
    FailStep(static_cast<ThreadContext<Alone<Team>, Shared>&>(c));
  } else if ((trouble & Trouble::kDropped) != 0 && !failed) {
    // Blocks that disagreed on a dropped source may have misjudged valid routing, so the replay
    // overrides Trouble::kUnsound.
    Replay<kOp>(c);
    trouble |= Trouble::kReadSlot;
    team.Sync();
    if (team.thread() == 0 && shared.unsound != 0 && shared.fault_claimed == 0)
      FailCorrupt(c, shared.unsound - 1);
  } else if ((trouble & Trouble::kUnsound) != 0 && !failed) {
    FailCorrupt(c, static_cast<int>(LoadRelaxed<Scope::kGpu>(c.control().unsound)));
  }
  team.DrainRows();
  team.Sync();
  const bool fails = shared.fault_claimed != 0;
  if (fails && !failed && team.thread() == 0)
    PostFailure(view, {shared.fault, kOp, lane, c.state.sequence});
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
