// How kernels go on without a lost rank under the policy `mask`. Only hosts decide who is lost.
#pragma once

#include "kernels/protocol/handle.h"
#include "kernels/protocol/wait.h"
#include "kernels/protocol/work.h"

namespace expertd {

/// Makes the lane go without `peer` in every step, by either protocol.
EXPERTD_HD void MaskSource(const View& view, int lane, int peer) {
  Control& own = view.control(view.rank);
  for (int parity = 0; parity < kDepth; ++parity) {
    StoreRelaxed(own.lanes[lane].flags[parity][peer], kMaskedFlag);
    StoreRelaxed(own.lanes[lane].openings[parity][peer], kMaskedFlag);
  }
  StoreAlike(own.lanes[lane].has_masked, 1);
  StoreAlike(own.masked[peer], 1);
}

/// Masks a word unless its source has raised it to `wanted`, and returns whether it is masked. The
/// compare-and-swap gives all blocks the same answer without a grid barrier.
EXPERTD_HD bool MaskUnlessRaised(uint64_t& word, uint64_t wanted) {
  uint64_t seen = 0;
  // The loop ends unless the source has written the word meanwhile.
  while ((seen = LoadAcquire(word)) < wanted) Replace(word, seen, kMaskedFlag);
  return seen >= kMaskedFlag;
}

/// Handles a wait for `peer` that was given up. If this rank's abort word is set, returns
/// `given_up`. Otherwise masks the peer, unless its flag has come after all.
EXPERTD_COLD Revocation MaskIfGone(const View& view, int lane, uint64_t step, int peer,
                                   Revocation given_up) {
  if (LoadRevocation(view)) return given_up;
  uint64_t& flag = view.control(view.rank).lanes[lane].flags[step % kDepth][peer];
  if (MaskUnlessRaised(flag, FlagAfter(step))) MaskSource(view, lane, peer);
  return {};
}

/// Fills the command's `missing`, once the step's sources are known.
template <class Context>
EXPERTD_HD void WriteMissing(Context& c) {
  int32_t* missing = c.template buffer<int32_t>(kMissing);
  ForEach(c.team, c.ranks(), [&](int rank) { missing[rank] = c.lacks(rank) ? 1 : 0; });
}

template <class Context>
EXPERTD_HD void ReportMissing(Context& c) {
  if (EXPERTD_RARELY(c.command.buffers[kMissing] != 0) && c.team.block() == 0) WriteMissing(c);
}

/// A reused handle says where each row lands. If a source is missing now and was not then, or the
/// reverse, the rows would land elsewhere, so the dispatch fails. The whole block returns the same.
template <class Context>
EXPERTD_HD bool CheckSameSources(Context& c) {
  if (!c.masks() || !c.reuses_handle()) return true;
  const int32_t* then = InHandle<int32_t>(c, HandleLayout::kStarts);
  bool differs = false;
  ForEach(c.team, c.ranks(), [&](int source) {
    if (int64_t{then[source + 1]} - then[source] == c.block.sources[source].batch_entries) return;
    c.Fail({Cause::kPeerMasked, source});
    differs = true;
  });
  return !c.team.SyncAny(differs);
}

/// Fails the operation if peers have masked this rank, since they may then have overwritten rows
/// while it read them. Only the last block to finish calls this, because reads of the board queue
/// up at a microsecond each. Returns `succeeded`, or false if the rank is masked.
template <class Context>
EXPERTD_HD bool CheckStillMember(Context& c, bool succeeded) {
  if (!EXPERTD_RARELY(c.masks()) || !c.receives()) return succeeded;
  // Whatever has ended the rank's service, such as the loss of its engine, has masked it too.
  const bool masked = c.team.thread() == 0 &&
                      LoadAcquire(c.view.board->abort) != static_cast<uint64_t>(Abort::kNone);
  if (masked) {
    const Revocation revoked = Revoke(c.view, Revocation::For(Cause::kMasked, c.rank(), c.rank()));
    if (succeeded) PostFailure(c.view, {revoked.fault(), c.op(), c.command.lane, c.state.sequence});
  }
  return !c.team.SyncAny(masked) && succeeded;
}

}  // namespace expertd
