// A decode combine lists the terms of its sums while the flags are on their way, as if every source
// did as this rank does. If one has not, the block lists them again before it reads any row.
#pragma once

#include "kernels/protocol/combine_receive.h"

namespace expertd {

/// Where a decode combine has the rows of a source that does as this rank does.
template <class Context>
EXPERTD_HD Extent ExpectedExtent(const Context& c, const CombineRound& round, int source) {
  return {.summed = round.summed ? 1 : 0,
          .entries = kMaxTokens,
          .row_stride = static_cast<int32_t>(c.geometry.slot.row_stride),
          .rows = c.slot_offset(source) + c.geometry.slot.rows(round.tokens)};
}

/// Fills block.sources for OpenTokensAhead(). A send half has the barrier that must come between.
template <class Context>
EXPERTD_HD void ExpectExtents(Context& c, const CombineRound& round) {
  if (!c.kDecodes) return;
  ForEachOnLastThreads(c.team, c.ranks(), [&](int source) {
    c.block.sources[source] = ExpectedExtent(c, round, source);
  });
  if (!c.sends()) c.team.Sync();
}

/// Opens the sums if each warp has at most one, and returns whether it has.
template <class Context>
EXPERTD_HD bool OpenTokensAhead(Context& c) {
  if (!c.kDecodes || c.command.tokens > c.team.blocks() * c.team.warps()) return false;
  OpenTokens(c, 0, c.command.tokens, [](bool) {});
  return true;
}

/// Whether the sum that the warp has opened ahead fits what its sources have published.
template <class Context>
EXPERTD_HD bool IsAsExpected(Context& c, const CombineRound& round) {
  const WarpState& warp = c.warp();
  return warp.sum.values == 0 || c.team.IdsWhere(c.shape().topk, [&](int k) {
    if (warp.ranks[k] < 0) return false;
    const Extent& found = c.block.sources[warp.ranks[k]];
    const Extent expected = ExpectedExtent(c, round, warp.ranks[k]);
    return found.summed != expected.summed || found.rows != expected.rows ||
           found.row_stride != expected.row_stride || warp.rows[k] >= found.entries;
  }) == 0;
}

}  // namespace expertd
