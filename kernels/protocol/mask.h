// How the kernels of a group with the policy `mask` go on without a rank. Hosts decide who that is.
#pragma once

#include "kernels/protocol/handle.h"
#include "kernels/protocol/wait.h"
#include "kernels/protocol/work.h"

namespace expertd {

/// Follows a wait for `peer` that was given up. Unless that has broken this rank too, the step goes
/// without the peer. A flag is marked only while it is incomplete, so no block has counted the peer
/// and none will: the whole grid has one view of who is missing, with no meeting.
EXPERTD_COLD Revocation MaskIfGone(const View& view, int lane, uint64_t step, int peer,
                                   Revocation given_up) {
  if (LoadRevocation(view)) return given_up;
  Control& own = view.control(view.rank);
  uint64_t& flag = own.lanes[lane].flags[step % kDepth][peer];
  uint64_t seen = 0;
  // It repeats only when one of the peer's blocks has added its share meanwhile.
  while ((seen = LoadAcquire(flag)) < FlagAfter(step)) Replace(flag, seen, kMaskedFlag);
  if (seen >= kMaskedFlag) StoreAlike(own.masked[peer], 1);
  return {};
}

/// Fills the command's `missing`, once the step's sources are known.
template <class Context>
EXPERTD_HD void ReportMissing(Context& c) {
  int32_t* missing = c.command.template buffer<int32_t>(kMissing);
  if (!EXPERTD_RARELY(missing != nullptr) || c.team.block() != 0) return;
  ForEach(c.team, c.ranks(), [&](int rank) { missing[rank] = c.lacks(rank) ? 1 : 0; });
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

/// Fails this rank's operation if the others have stopped waiting for it: they may then have
/// written later rows over those that it has read. The last block to finish calls it, alone, since
/// the reads of a board from several blocks queue up, at a microsecond each. `succeeded` is what
/// that block has found so far, and the result takes its place.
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
