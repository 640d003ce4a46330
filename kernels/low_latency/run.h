// The low-latency protocol: dispatch and combine on one node, for decode. Geometry::For() says
// which commands take it.
//
// Everything that crosses to another rank carries the proof of its own arrival (arrival.h), so an
// operation has no fence, no flag and no barrier among blocks, and a dispatch is one crossing:
//
//   dispatch   one block for each reader posts a header, totals and entries, while the other blocks
//              send the rows (dispatch_send.h). Every block then sums the totals, and its warps
//              move each unit to its places as it comes (dispatch_receive.h).
//   combine    owners post a header and their weights, and each rank returns its rows or their sum
//              (combine_send.h). The owner adds them up as they come (combine_receive.h).
//
// Steps alternate between two sets of inboxes. A rank posts its header for step n + 1 only after
// its kernel of step n has ended, and so has emptied all that it has read. That header is the
// credit with which its peers write the same inboxes again in step n + 2.
//
// A batch that its inbox does not hold goes through the slot, behind a flag. Each source chooses
// for itself, and its header says which. recovery.h has all that happens when a step goes wrong.
#pragma once

#include "kernels/low_latency/recovery.h"
#include "kernels/protocol/run.h"

namespace expertd::low_latency {

/// LaneControl::finished has a count of blocks, one of those with each Trouble, and one of
/// failures.
constexpr int kCountBits = 10;
constexpr uint64_t kFailedBlock = uint64_t{1} << (1 + Trouble::kKinds) * kCountBits;
static_assert(kMaxSms < 1 << kCountBits);

/// What a block may do before the kernel in front of it has ended. It ends in a barrier.
template <Op kOp, class Team>
EXPERTD_HD void Prepare(Team& team, const View& view, const Command& command,
                        const Geometry& geometry, Shared& shared) {
  constexpr int kWords = offsetof(Shared, finished) / sizeof(uint32_t);
  const Context<Team, kOp> c{{team, view, command, geometry, shared, {}}, command};
  ForEach(team, kWords, [&](int word) { reinterpret_cast<uint32_t*>(&shared)[word] = 0; });
  if (kOp == Op::kDispatch && c.sends() && FirstReader(team) < c.ranks()) {
    ForEach(team, Shared::Tables::For(geometry, c.ranks()).padded, [&](int i) { shared.words[i] = 0; });
  }
  if (c.closes() && team.thread() == team.threads() - 1) shared.agreement = AgreementOf(c);
  team.Sync();
}

// A block counts itself with no fence, which would wait for all its stores. Unless there is trouble,
// the closing block then overwrites only the lane's state, whose values that block has already used.
// A host's sanitizers do not know such an order, so there these two release and acquire.

EXPERTD_HD void AddBlocks(uint64_t& finished, uint64_t counts) {
#ifdef __CUDA_ARCH__
  Accumulate(finished, counts);
#else
  AddRelease(finished, counts);
#endif
}

EXPERTD_HD uint64_t LoadBlocks(const uint64_t& finished) {
#ifdef __CUDA_ARCH__
  return LoadRelaxed<Scope::kGpu>(finished);
#else
  return LoadAcquire(finished);
#endif
}

/// Returns the block's counts of each Trouble. The first block to fail puts its fault on the board.
EXPERTD_COLD uint64_t CountTrouble(Step step, const Command& command, const Geometry& geometry) {
  Shared& shared = step.shared;
  const Op op = command.op;
  const uint64_t sequence = step.control().state.sequence;
  if ((shared.trouble & Trouble::kStray) != 0) FailOnStrayRouting(step.view, command, geometry, shared);
  if (shared.fault_claimed != 0 &&
      AddRelaxed<Scope::kGpu>(step.control().finished, kFailedBlock) < kFailedBlock) {
    PostFailure(step.view, {shared.fault, op, step.lane, sequence});
  }
  uint64_t counts = 0;
  Unrolled<Trouble::kKinds>([&](int kind) {
    counts += uint64_t{shared.trouble >> kind & 1} << (1 + kind) * kCountBits;
  });
  return counts;
}

/// Counts this block as finished, and then as settled, which only Recover() waits for. One thread
/// calls this, behind a barrier.
template <class Context>
EXPERTD_HD void CountFinished(Context& c) {
  uint64_t counts = c.closes() ? 0 : 1;
  if (EXPERTD_RARELY((c.block.fault_claimed | c.block.trouble) != 0)) {
    counts += CountTrouble(c.step(), c.given, c.geometry);
  }
#ifdef LL_NOWAIT
  if (LL_NOWAIT != 1 || !c.receives()) return;
#endif
  if (counts != 0) AddBlocks(c.control().finished, counts);
  if (!c.receives()) return;
  if (c.closes()) return Accumulate(c.control().settled, uint64_t{1} - c.team.blocks());
  AddRelease<Scope::kGpu>(c.control().settled, 1);
}

template <class Team>
EXPERTD_COLD uint64_t AwaitBlocksSlowly(Team team, Step step) {
  uint64_t counts = 0;
  const Revocation given_up = Await(team, step.view, step.lane, -1, [&] {
    counts = LoadBlocks(step.control().finished);
    return static_cast<int>(counts % (1 << kCountBits)) == team.blocks() - 1;
  });
  // The group is broken then, and Recover() says so.
  return given_up ? counts | 1 << kCountBits : counts;
}

/// Waits for the rank's other blocks, whose own waits are bounded, and returns their counts.
template <class Context>
EXPERTD_HD uint64_t AwaitBlocks(Context& c) {
  uint64_t& finished = c.control().finished;
  uint64_t counts = LoadBlocks(finished);
  const auto came = [&] { return static_cast<int>(counts % (1 << kCountBits)) == c.team.blocks() - 1; };
  EXPERTD_ROLLED
  for (int polls = 0; !came() && polls < 16 * c.team.kQuickPolls; ++polls) counts = LoadBlocks(finished);
  if (EXPERTD_RARELY(!came())) counts = AwaitBlocksSlowly(c.team, c.step());
  StoreRelaxed<Scope::kGpu>(finished, 0);
  return counts;
}

/// What the closing block's last thread reads as the command begins, and uses only at its end.
struct Watch {
  uint64_t abort = 0;
  uint64_t revocation = 0;

  template <class Context>
  EXPERTD_HD void Load(Context& c) {
    if (c.team.thread() != c.team.threads() - 1) return;
    if (EXPERTD_RARELY(c.masks()) && c.receives()) abort = LoadRelaxed(c.view.board->abort);
    revocation = LoadRelaxed(c.view.control(c.rank()).revocation);
  }
};

/// Writes the records and moves the lane on. A command that was not admitted leaves it as it was.
template <class Context>
EXPERTD_HD void Conclude(Context& c, bool succeeded) {
  auto& team = c.team;
  EndRecord(team, c.view, c.block.record, c.command.lane, c.state.sequence,
            {c.op(), c.command.phase, !succeeded, c.command.tokens});
  if (team.thread() == 0 && c.admitted()) {
    LaneState next = c.state;
    next.awaits = c.receives() ? Awaits::kAnything : Awaits::kReceiveHalf;
    if (!succeeded && LoadRevocation(c.view)) next.awaits = Awaits::kReset;
    next.step += c.receives() ? 1 : 0;
    next.sequence += c.receives() ? 1 : 0;
    c.control().state = next;
  }
  if (c.op() != Op::kDispatch || !succeeded || !c.receives()) return;
  const Totals totals = Totals::Of(c);
  RecordExperts(team, c.view, c.block.record, c.shape().experts, totals.experts,
                [&](int expert) { return totals.rows(expert); });
}

/// It takes all registers, so it is the last thing that a kernel calls.
template <Op kOp, class Team>
EXPERTD_COLD void ConcludeAfterTrouble(Team team, const View& view, const Command& command,
                                       const Geometry& geometry, Shared& shared, bool masked) {
  auto c = Context<Team, kOp>::For(team, view, command, command, geometry, shared);
  const uint64_t counts = shared.finished;
  uint32_t trouble = 0;
  Unrolled<Trouble::kKinds>([&](int kind) {
    if ((counts >> (1 + kind) * kCountBits) % (1 << kCountBits) != 0) trouble |= 1U << kind;
  });
  Conclude(c, Recover<kOp>(team, view, command, geometry, shared, c.receives() ? trouble : 0,
                           counts >= kFailedBlock, masked));
}

/// Ends the command, in the closing block.
template <class Context>
EXPERTD_HD void Close(Context& c, const Watch& watch) {
  auto& team = c.team;
  uint64_t counts = 0;
#ifdef LL_NOWAIT
  if (team.thread() == team.threads() - 1) { if (c.sends() && c.receives() && LL_NOWAIT == 1 || !c.sends() && LL_NOWAIT == 1) counts = AwaitBlocks(c); }
#else
  if (team.thread() == team.threads() - 1) c.block.finished = counts = AwaitBlocks(c);
#endif
  if (EXPERTD_RARELY(team.SyncAny((watch.abort | watch.revocation | counts >> kCountBits) != 0))) {
    return ConcludeAfterTrouble<Context::op()>(team, c.view, c.given, c.geometry, c.block,
                                               watch.abort != 0);
  }
  Conclude(c, true);
}

template <class Context>
EXPERTD_HD void RunDispatch(Context& c) {
  if (c.sends()) SendDispatch(c);
  if (c.receives() && c.admitted()) ReceiveDispatch(c);
}

template <class Context>
EXPERTD_HD void RunCombine(Context& c) {
  constexpr uint32_t kLineBytes = 128;
  constexpr uint64_t kMostPrefetched = 8192;
  auto& team = c.team;
  if (team.thread() * kLineBytes < Min(c.geometry.handle.bytes, kMostPrefetched)) {
    team.Prefetch(c.command.buffer(kHandle) + team.thread() * kLineBytes);
  }
  const Returns returns = Returns::For(c, InHandle<HandleHeader>(c, 0)->most_tokens);
  const int entries = InHandle<int32_t>(c, HandleLayout::kStarts)[c.ranks()];
  if (c.sends() && team.block() == Max(team.blocks() - 2, 0) && !c.by_token() && !RoundsOnce(c)) {
    PostWeights(c);
  }
  if (c.closes()) {
    HandleHeader handle;
    const Fault fault = OpenHandle(c, handle);
    if (!c.admitted()) return;
    if (c.sends()) OpenReturns(c, handle, returns, fault);
    if (c.receives()) CheckHeaders(c, handle);
    if (c.receives()) ReportOnIds(c);
  }
  // A branch on the lane's state would make the loads of the handle wait for it.
  if (c.sends()) SendCombine(c, returns, c.admitted() ? entries : 0);
  if (c.receives() && c.admitted()) ReceiveCombine(c);
}

/// `command` has passed the checks, and its buffers are addresses. All blocks of the team must be
/// able to run at the same time, and have called Prepare().
template <Op kOp, class Team>
EXPERTD_HD void Execute(Team& team, const View& view, const Command& command, const Command& given, const Geometry& geometry,
                    Shared& shared) {
  auto c = Context<Team, kOp>::For(team, view, command, given, geometry, shared);
  const bool last = team.thread() == team.threads() - 1;
  Watch watch;
  if (c.closes()) {
    watch.Load(c);
    BeginRecord(team, view, command.lane, shared.record);
  }

  if constexpr (kOp == Op::kDispatch) {
    RunDispatch(c);
  } else {
    RunCombine(c);
  }

  team.DrainRows();
  team.Sync();
  team.NearsEnd();
  if (EXPERTD_RARELY(!c.admitted()) && last) c.Fail(FaultOfLane(c, LoadRevocation(view)));
  if (last) CountFinished(c);
  if (c.closes()) Close(c, watch);
}

}  // namespace expertd::low_latency
