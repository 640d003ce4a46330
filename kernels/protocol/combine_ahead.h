// A decode combine lists the terms of its sums while the flags are on their way, as if every source
// did as this rank does. If one has not, the block lists them again before it reads any row.
#pragma once

#include "kernels/protocol/combine_receive.h"

namespace expertd {

/// Fills block.sources for OpenTokensAhead(). A send half has the barrier that must come between.
template <class Context>
EXPERTD_HD void ExpectExtents(Context& c, const CombineRound& round) {
  if (!c.kDecodes) return;
  ForEachOnLastThreads(c.team, c.ranks(), [&](int source) {
    c.block.sources[source] = {.summed = round.summed ? 1 : 0,
                               .tokens = round.tokens,
                               .entries = kMaxTokens,
                               .row_stride = static_cast<int32_t>(c.geometry.slot.row_stride),
                               .rows = c.slot_offset(source) + c.geometry.slot.rows(round.tokens)};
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

/// Whether a source's rows lie where ExpectExtents() has them.
EXPERTD_HD bool IsAsExpected(const Extent& found, const Extent& expected) {
  return found.where == expected.where && found.summed == expected.summed &&
         found.first_token == expected.first_token && found.tokens == expected.tokens &&
         found.entries >= 0 && found.row_stride == expected.row_stride &&
         found.rows == expected.rows;
}

/// Whether the token that the warp has opened ahead has an entry that its rank does not return:
/// that rank is missing, or the handle is corrupt.
template <class Context>
EXPERTD_HD bool LacksEntries(Context& c) {
  const WarpState& warp = c.warp();
  return warp.sum.values != 0 && c.team.IdsWhere(c.shape().topk, [&](int k) {
    return warp.ranks[k] >= 0 && warp.rows[k] >= c.block.sources[warp.ranks[k]].entries;
  }) != 0;
}

}  // namespace expertd
