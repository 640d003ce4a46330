// The low-latency protocol: dispatch and combine for decode.
// Geometry::ChoosesLowLatency() says which commands take it.
//
// Everything that crosses to another rank carries the proof of its own arrival (arrival.h), so an
// operation has no fence, no flag and no barrier among blocks, and a dispatch is one crossing:
//
//   dispatch   one block for each reader posts a header, totals and entries, while the other blocks
//              send the rows (dispatch_send.h). Every block then sums the totals, and its warps
//              move each unit to its places as it comes (dispatch_receive.h).
//   combine    owners post a header and their weights, and each rank returns its rows or their sum
//              (combine_send.h). The owner adds them up as they come (combine_receive.h).
//              signalled_send.h has a send half for rows that are still being computed.
//
// Steps alternate between two sets of inboxes. A rank posts its header for step n + 1 only after
// its kernel of step n has ended, and so has emptied all that it has read. That header is the
// credit with which its peers write the same inboxes again in step n + 2.
//
// A batch that its inbox does not hold goes through the slot, behind a flag. Each source chooses
// for itself, and its opening says which way. Ranks of other nodes get their part as one
// put (across_nodes.h). recovery.h handles a step that goes wrong.
#pragma once

#include "kernels/low_latency/going_on.h"
#include "kernels/low_latency/recovery.h"
#include "kernels/protocol/run.h"

namespace expertd::low_latency {

/// LaneControl::finished packs counts of kCountBits each: the finished blocks, the blocks with each
/// kind of Trouble, and the blocks that have failed.
constexpr int kCountBits = 10;
constexpr uint64_t kFailedBlock = uint64_t{1} << (1 + Trouble::kKinds) * kCountBits;
static_assert(kMaxSms < 1 << kCountBits);

/// The setup that a block may do before the stream's previous kernel ends. It ends in a barrier.
template <class Team>
EXPERTD_HD void Prepare(Team& team, const Call& call, Shared& shared) {
  constexpr int kWords = offsetof(Shared, finished) / sizeof(uint32_t);
  Context<Team> c{{team, call.view, call.known, call.geometry, shared, {}}, call.masks, false};
  ForEach(team, kWords, [&](int word) { reinterpret_cast<uint32_t*>(&shared)[word] = 0; });
  if (c.op() == Op::kDispatch) ClearTables(c);
  if constexpr (kSpansNodes<Context<Team>>) ClearPackings(c);
  if (team.thread() == team.threads() - 1) {
    shared.view = &call.view;
    shared.command = &call.command;
    shared.geometry = &call.geometry;
    shared.agreement = AgreementOf(c);
  }
  team.Sync();
}

// A block counts itself without a fence, which would wait for all its stores. That is safe because,
// barring trouble, the closing block then overwrites only the lane's state, which the counted block
// has already read. A host uses release and acquire order, which its sanitizers understand.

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
template <class Team>
EXPERTD_COLD uint64_t CountTrouble(Team team) {
  auto c = ContextOf(team);
  Shared& shared = c.block;
  if (!c.admitted()) c.Fail(FaultOfLane(c, LoadRevocation(c.view)));
  if (shared.unsound != 0) {
    StoreRelaxed<Scope::kGpu>(c.control().unsound, shared.unsound - 1);
    BlockOr(shared.trouble, Trouble::kUnsound);
  }
  if (shared.fault_claimed != 0 &&
      AddRelaxed<Scope::kGpu>(c.control().finished, kFailedBlock) < kFailedBlock) {
    PostFailure(c.view, {shared.fault, c.op(), c.command.lane, c.state.sequence});
  }
  uint64_t counts = 0;
  Unrolled<Trouble::kKinds>(
      [&](int kind) { counts += uint64_t{shared.trouble >> kind & 1} << (1 + kind) * kCountBits; });
  return counts;
}

/// Counts this block as finished, and then as settled, which only Recover() waits for. One thread
/// calls this, behind a barrier.
template <class Context>
EXPERTD_HD void CountFinished(Context& c) {
  const Shared& shared = c.block;
  uint64_t counts = c.closes() ? 0 : 1;
  if (EXPERTD_RARELY((shared.fault_claimed | shared.trouble | shared.unsound) != 0 ||
                     !c.admitted())) {
    counts += CountTrouble(c.team);
  }
  if (counts != 0) AddBlocks(c.control().finished, counts);
  if (!c.receives()) return;
  if (c.closes()) return Accumulate(c.control().settled, uint64_t{1} - c.team.blocks());
  AddRelease<Scope::kGpu>(c.control().settled, 1);
}

template <class Team>
EXPERTD_HD bool AllFinished(Team& team, uint64_t counts) {
  return static_cast<int>(counts % (1 << kCountBits)) == team.blocks() - 1;
}

template <class Team>
EXPERTD_COLD uint64_t AwaitBlocksSlowly(Team team) {
  auto c = ContextOf(team);
  uint64_t counts = 0;
  const Revocation given_up = Await(team, c.view, c.command.lane, -1, [&] {
    return AllFinished(team, counts = LoadBlocks(c.control().finished));
  });
  // The group is broken then, and Recover() says so.
  return given_up ? counts | 1 << kCountBits : counts;
}

/// Waits for the rank's other blocks, whose own waits are bounded, and returns their counts.
template <class Context>
EXPERTD_HD uint64_t AwaitBlocks(Context& c) {
  uint64_t& finished = c.control().finished;
  uint64_t counts = 0;
  if (EXPERTD_RARELY(!PollBriefly(
          c.team, [&] { return AllFinished(c.team, counts = LoadBlocks(finished)); }))) {
    counts = AwaitBlocksSlowly(c.team);
  }
  StoreRelaxed<Scope::kGpu>(finished, 0);
  if (kSpansNodes<Context>) StoreRelaxed<Scope::kGpu>(c.control().staged, 0);
  return counts;
}

/// Loads what the closing block needs only at its end. Reading the board crosses PCIe, so this
/// comes after the posts that peers wait for, on a thread that has no header to check.
template <class Context>
EXPERTD_HD void LoadForClosing(Context& c) {
  if (c.team.thread() != Max(c.team.threads() - 1 - 2 * c.team.warp_size(), 0)) return;
  const bool reads_board = EXPERTD_RARELY(c.masks()) && c.receives() && !kSpansNodes<Context>;
  const uint64_t abort = reads_board ? LoadRelaxed(c.view.board->abort) : 0;
  const uint64_t revocation = LoadRelaxed(c.view.control(c.rank()).revocation);
  c.block.record.number = LoadRelaxed<Scope::kGpu>(c.view.records().next[c.command.lane]);
  c.block.aborted = abort != 0 ? 1 : 0;
  c.block.revoked = revocation != 0 ? 1 : 0;
}

/// Prefetches the start of the ids, weights and handle, whose loads would otherwise be serial.
template <class Team>
EXPERTD_HD void PrefetchInputs(Team& team, const Call& call) {
  const Command& command = call.known;
  constexpr uint32_t kLineBytes = 128;
  const uint32_t at = team.thread() * kLineBytes;
  const uint32_t words = command.tokens * command.shape.topk * sizeof(float);
  const auto prefetch = [&](Buffer buffer, uint32_t bytes) {
    if (command.buffers[buffer] != 0 && at < bytes) team.Prefetch(call.command.buffer(buffer) + at);
  };
  if (command.op == Op::kDispatch && command.phase == Phase::kReceive) return;
  prefetch(kIds, command.id_type == IdType::kInt64 ? 2 * words : words);
  prefetch(kWeights, words);
  if (command.op == Op::kCombine) {
    constexpr uint32_t kLeastHandleBytes = 2048;
    prefetch(kHandle, Min<uint32_t>(call.geometry.handle.bytes, kLeastHandleBytes + 2 * words));
  }
}

/// Writes the record and, if the command was admitted, advances the lane's state. The closing
/// block's last thread calls this.
template <class Context>
EXPERTD_HD void Conclude(Context& c, bool succeeded) {
  if (c.admitted()) {
    LaneState next = c.state;
    next.awaits = c.receives() ? Awaits::kAnything : Awaits::kReceiveHalf;
    if (!succeeded && LoadRevocation(c.view)) next.awaits = Awaits::kReset;
    next.step += c.receives() ? 1 : 0;
    next.sequence += c.receives() ? 1 : 0;
    c.control().state = next;
  }
  EndRecord(c.team, c.view, c.block.record, c.command.lane, c.state.sequence,
            {c.op(), c.command.phase, !succeeded, c.command.tokens});
}

/// Adds the rows that a dispatch delivers to the records, or takes them back.
template <class Context>
EXPERTD_HD void RecordRows(Context& c, int64_t sign) {
  if (c.op() != Op::kDispatch || !c.receives() || !c.admitted()) return;
  const Totals totals = Totals::Of(c);
  RecordExperts(c.team, c.view, c.block.record, c.shape().experts, totals.experts,
                [&](int expert) { return sign * totals.rows(expert); });
}

/// This function needs all registers, so it is the last that a kernel calls.
template <Op kOp, class Team>
EXPERTD_COLD void ConcludeAfterTrouble(Team team) {
  auto c = ContextOf(team);
  const uint64_t counts = c.block.finished;
  uint32_t trouble = 0;
  Unrolled<Trouble::kKinds>([&](int kind) {
    if ((counts >> (1 + kind) * kCountBits) % (1 << kCountBits) != 0) trouble |= 1U << kind;
  });
  RecordRows(c, -1);
  const bool succeeded = Recover<kOp>(team, c.receives() ? trouble : 0, counts >= kFailedBlock);
  if (succeeded) RecordRows(c, 1);
  team.Sync();
  if (team.thread() == team.threads() - 1) Conclude(c, succeeded);
}

/// Ends the command, in the closing block.
template <Op kOp, class Context>
EXPERTD_HD void Close(Context& c) {
  auto& team = c.team;
  bool troubled = false;
  RecordRows(c, 1);
  if (team.thread() == team.threads() - 1) {
    const uint64_t counts = c.block.finished = AwaitBlocks(c);
    troubled = (c.block.aborted | c.block.revoked | counts >> kCountBits) != 0;
    if (!EXPERTD_RARELY(troubled)) Conclude(c, true);
  }
  if (EXPERTD_RARELY(team.SyncAny(troubled))) ConcludeAfterTrouble<kOp>(team);
}

// These two return false if the command `starts`, and has not gone on to receive.

template <class Context>
EXPERTD_HD bool RunDispatch(Context& c) {
  if (c.closes() && c.sends() && c.admitted()) PostHeaders(c, {});
  if (c.sends()) SendDispatch(c);
  if (c.closes()) LoadForClosing(c);
  if (c.starts() && !GoesOn(c)) return false;
  if (!c.receives() || !c.admitted()) return true;
  if (c.closes()) CheckHeaders(c, {});
  ReceiveDispatch(c, false);
  return true;
}

template <class Context>
EXPERTD_HD bool RunCombine(Context& c) {
  Returns returns = Returns::For(c);
  if (c.sends() && PostsForCombine(c) && !c.by_token() && !RoundsOnce(c)) PostWeights(c);
  HandleHeader handle;
  if (c.closes()) {
    OpenHandle(c, handle);
    if (c.sends() && c.admitted()) PostHeaders(c, handle);
  }
  Turn turn{Turn::kNoRow};
  if constexpr (kSpansNodes<Context>) {
    if (c.sends() && c.admitted()) turn = SendCombineMessages(c, handle, returns.InMessages(c));
  }
  if (c.closes()) {
    if (c.sends() && c.admitted()) OpenReturns(c, handle, returns, false);
    LoadForClosing(c);
    if (c.fused() && c.admitted()) CheckHeaders(c, handle);
  }
  if (c.sends()) SendCombine(c, returns, kSpansNodes<Context> ? turn : FirstReturn(c));
  if (c.starts()) {
    if (!GoesOn(c)) return false;
    if (c.closes()) CheckHeaders(c, handle);
  }
  if (c.receives()) ReceiveCombine(c, false);
  return true;
}

/// Tells the hosts that this rank has heard from all others, so that a peer which still waits for
/// it has a bad link.
template <class Context>
EXPERTD_HD void PostFinished(const Context& c) {
  if (!c.receives() || !c.admitted() || BlockLoad(c.block.fault_claimed) != 0) return;
  StoreRelaxed(c.view.board->lanes[c.command.lane].finished,
               PackProgress(c.op(), c.state.sequence));
}

template <Op kOp, class Context>
EXPERTD_HD void End(Context& c) {
  auto& team = c.team;
  team.DrainRows();
  team.Sync();
  // A step that has gone wrong still waits for peers, in Recover().
  if (!EXPERTD_RARELY(c.closes() && BlockLoad(c.block.trouble) != 0)) team.NearsEnd();
  if (kSpansNodes<Context> && c.closes() && team.thread() == 0) PostFinished(c);
  if (team.thread() == team.threads() - 1) CountFinished(c);
  if (c.closes()) Close<kOp>(c);
}

template <Op kOp, class Team>
EXPERTD_COLD void EndAsSendHalf(Team team) {
  Shared& shared = team.low_latency_memory();
  if (team.thread() == 0) {
    shared.send_half = *shared.command;
    shared.send_half.phase = Phase::kSend;
    shared.send_half.starts = 0;
    shared.command = &shared.send_half;
  }
  team.Sync();
  auto c = ContextOf(team);
  End<kOp>(c);
}

/// Begins the record, and tells the board.
template <class Team>
EXPERTD_HD void Begin(Team& team, Context<Team>& c, Shared& shared) {
  if (c.closes() && team.thread() == 0) {
    shared.record.began_ns = team.Now();
    if (c.sends() && c.admitted()) PostProgress(c);
  }
}

/// Runs a checked command whose buffers are addresses. All blocks of the team must be co-resident,
/// and have called Prepare(). Returns false if the command `starts` and has ended as a send half.
template <Op kOp, class Team>
EXPERTD_HD bool Execute(Team& team, const Call& call, Shared& shared) {
  PrefetchInputs(team, call);
  auto c = Context<Team>::For(team, call, shared);
  Begin(team, c, shared);
  bool whole = true;
  if constexpr (kOp == Op::kDispatch) {
    whole = RunDispatch(c);
  } else {
    whole = RunCombine(c);
  }
  EXPERTD_RARELY(!whole) ? EndAsSendHalf<kOp>(team) : End<kOp>(c);
  return whole;
}

}  // namespace expertd::low_latency
