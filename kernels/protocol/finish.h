#pragma once

#include "kernels/protocol/block.h"
#include "kernels/protocol/wait.h"

namespace expertd {

/// Adds the block's `amount` to Doorbell::done. A GPU needs no fence even for kSent, since the
/// loads of the inputs have returned by then. A host uses release order, which its sanitizers
/// understand.
template <class Team>
EXPERTD_HD void Advance(Team& team, Doorbell& doorbell, uint64_t amount) {
  if (team.thread() != team.threads() - 1) return;
#ifdef __CUDA_ARCH__
  Accumulate(doorbell.done, amount);
#else
  AddRelease(doorbell.done, amount);
#endif
}

/// What a block learns when it finishes.
struct Verdict {
  /// No other block has finished.
  bool first;
  /// No other block is still at work.
  bool last;
  /// No block that has finished has failed.
  bool succeeded;
};

/// Counts this block as finished. The first block to fail puts its fault on the board. With
/// `ordered`, every block's writes are visible to the last block.
template <class Context>
EXPERTD_HD Verdict Finish(Context& c, bool ordered = false) {
  constexpr uint64_t kFailedBlock = uint64_t{1} << 32;
  uint64_t& finished = c.lane(c.rank()).finished;
  c.team.NearsEnd();
  const bool failed = c.team.SyncAny(c.failed);
  if (c.team.thread() == 0) {
    if (failed && AddRelaxed<Scope::kGpu>(finished, kFailedBlock) < kFailedBlock) {
      PostFailure(c.view, {c.block.fault, c.op(), c.command.lane, c.state.sequence});
    }
    // A fence would wait for all the block's stores, so by default only a failed block pays for
    // one: its writes must land before the last block poisons the results. Other blocks' values are
    // right.
    c.block.finished = 1 + (failed || ordered ? AddAcquireRelease<Scope::kGpu>(finished, 1)
                                              : AddRelaxed<Scope::kGpu>(finished, 1));
    if (c.block.finished >= kFailedBlock) LoadAcquire<Scope::kGpu>(finished);
    if (c.block.finished % kFailedBlock == static_cast<uint64_t>(c.team.blocks())) {
      StoreRelaxed<Scope::kGpu>(finished, 0);
    }
  }
  c.team.Sync();
  return {c.block.finished % kFailedBlock == 1,
          c.block.finished % kFailedBlock == static_cast<uint64_t>(c.team.blocks()),
          c.block.finished < kFailedBlock};
}

}  // namespace expertd
