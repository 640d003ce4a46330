// Pipeline send and receive. From each rank to each other, messages take `pipe_depth` places in
// turn. The sender's signal counts the messages written, and the receiver's credit those read.
#pragma once

#include "kernels/protocol/finish.h"
#include "kernels/protocol/mail.h"
#include "kernels/protocol/record.h"

namespace expertd {

/// Pipeline messages and signals use this lane's queues in a transport, whichever lane runs them.
constexpr int kPipeLane = 0;

/// Copies `bytes`, a multiple of 4, across the grid.
template <class Context>
EXPERTD_HD void CopyMessage(Context& c, std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int64_t kPiece = 8192;
  auto& team = c.team;
  const int64_t bulk = bytes / 16 * 16;
  EXPERTD_ROLLED
  for (int64_t at = (team.warp() * team.blocks() + team.block()) * kPiece; at < bulk;
       at += team.warps() * team.blocks() * kPiece) {
    team.CopyRow(c.warp(), 1, from + at, static_cast<int>(Min(kPiece, bulk - at)), [&] {
      if (team.lane_id() == 0) c.warp().terms[0].row = to + at;
    });
    team.SyncWarp();
  }
  if (team.block() != 0) return;
  ForEach(team, static_cast<int>(bytes - bulk), [&](int i) { to[bulk + i] = from[bulk + i]; });
}

/// Waits until the peer's signal of this kind has reached `count`. One thread calls it.
template <class Context, class Port>
EXPERTD_HD Fault AwaitPipe(Context& c, Port& port, Signal kind, uint64_t count) {
  const int peer = c.command.peer;
  if (const Revocation revoked = LoadRevocation(c.view)) return revoked.fault();
  if (LoadAlike(c.view.control(c.rank()).masked[peer]) != 0) return {Cause::kPeerMasked, peer};
  const Revocation given_up = Await(c.team, c.view, c.command.lane, peer, [&] {
    return LoadSignal(port, c.view, kPipeLane, kind, peer) >= count;
  });
  if (!given_up) return {};
  return LoadRevocation(c.view) ? given_up.fault() : Fault{Cause::kPeerMasked, peer};
}

/// Ends a send or a receive towards its peer. One thread calls it, once all blocks have finished.
template <class Context, class Port>
EXPERTD_HD void PostPipe(Context& c, Port& port, const Mailbox& box, uint64_t message) {
  const View& view = c.view;
  const bool sends = c.op() == Op::kSend;
  if (sends) *At<int64_t>(box.address(view), 0) = c.command.bytes;
  const uint64_t bytes = sends ? kPipeHeaderBytes + AlignUp(c.command.bytes, 16) : 0;
  const Revocation given_up =
      Deliver(c.team, port, view, {kPipeLane, box.peer, box.there, box.staged, bytes},
              sends ? Signal::kPipeData : Signal::kPipeCredit, message + 1);
  if (given_up) PostFailure(view, {given_up.fault(), c.op(), c.command.lane, message});
}

/// A failure has the message's number as its sequence. A receive that fails fills its buffer with
/// NaN, and one of the wrong size still uses up the message.
template <class Context, class Port>
EXPERTD_HD void RunPipe(Context& c, Port port) {
  auto& team = c.team;
  const View& view = c.view;
  const Command& command = c.command;
  const bool sends = c.op() == Op::kSend;
  const int peer = command.peer;
  const int own = SignalIndex(kPipeLane, sends ? Signal::kPipeData : Signal::kPipeCredit, peer);
  const uint64_t message = LoadRelaxed<Scope::kGpu>(view.control(c.rank()).signalled[own]);
  const uint64_t depth = view.layout.pipe_depth;
  const Mailbox box{peer, view.layout.pipe_offset(c.rank(), message),
                    view.layout.pipe_staging_offset(peer, message)};
  std::byte* place =
      sends ? box.address(view) : view.window(c.rank()) + view.layout.pipe_offset(peer, message);
  c.state.sequence = message;

  BeginRecord(team, view, command.lane, c.block.record);
  bool heard = false;
  if (team.thread() == 0) {
    c.block.fault_claimed = 0;
    // Post the operation, so that the watchdog does not mistake this wait for a collective's.
    if (team.block() == 0)
      StoreRelaxed(view.board->lanes[command.lane].posted, PackProgress(c.op(), message));
    Fault fault = sends ? AwaitPipe(c, port, Signal::kPipeCredit, Max(message + 1, depth) - depth)
                        : AwaitPipe(c, port, Signal::kPipeData, message + 1);
    heard = !fault;
    if (heard && !sends && *At<int64_t>(place, 0) != command.bytes) {
      fault = {Cause::kPipeMismatch, peer, 0, *At<int64_t>(place, 0), command.bytes};
    }
    if (fault) c.Fail(fault);
  }
  if (!team.SyncAny(c.failed)) {
    team.FenceRows();
    std::byte* data = place + kPipeHeaderBytes;
    CopyMessage(c, sends ? data : command.buffer(kOut), sends ? command.buffer(kX) : data,
                command.bytes);
  }
  team.DrainRows();
  const Verdict verdict = Finish(c, true);
  if (!verdict.last) return;
  if (heard && (verdict.succeeded || !sends)) PostPipe(c, port, box, message);
  EndRecord(team, view, c.block.record, command.lane, message,
            {c.op(), command.phase, !verdict.succeeded, 0});
  if (sends || verdict.succeeded) return;
  ForEach(team, command.bytes / 4,
          [&](int64_t i) { command.buffer<uint32_t>(kOut)[i] = kNanAsBf16OrFloat; });
}

}  // namespace expertd
