// Clears the unused rows of the expanded layout.
#pragma once

#include "kernels/protocol/places.h"

namespace expertd {

template <class Context>
EXPERTD_HD void ClearRow(Context& c, int64_t row, bool again) {
  const Command& command = c.command;
  c.team.ZeroRow(c.buffer(kOut) + row * c.geometry.row_bytes, c.geometry.row_bytes, again);
  if (const OutScales<Context> scales(c); scales.words() != 0) {
    EXPERTD_ROLLED
    for (int word = c.team.lane_id(); word < scales.words(); word += c.team.warp_size()) {
      scales.row(0, row)[word * scales.word_step()] = 0;
    }
  }
  if (c.team.lane_id() != 0) return;
  if (command.buffers[kOutWeights] != 0) c.template buffer<float>(kOutWeights)[row] = 0.0F;
  if (command.buffers[kOutTokens] != 0) c.template buffer<int32_t>(kOutTokens)[row] = -1;
}

/// Clears what the command's `padding` asks, across the grid. The rows must fit the capacity.
template <class Context, class Totals>
EXPERTD_HD void ClearPadding(Context& c, const Totals& totals) {
  if (!IsExpanded(c) || c.command.padding == Padding::kNone) return;
  const int experts = LocalExperts(c);
  const int warps = c.team.blocks() * c.team.warps();
  const int spans = experts + (c.command.padding == Padding::kZeroAll ? 1 : 0);
  const auto capacity = static_cast<uint32_t>(c.geometry.capacity);
  // Rows go to the warps round-robin, across spans. The last warps go first, since they have
  // delivered the fewest rows.
  auto turn = static_cast<uint32_t>(warps - 1 - (c.team.warp() * c.team.blocks() + c.team.block()));
  bool again = false;
  uint32_t end = 0;
  EXPERTD_ROLLED
  for (int span = 0; span < spans; ++span) {
    const uint32_t begin = span < experts ? Min(totals.rows_end(span), capacity) : end;
    end = span < experts ? Min(Padded(c, begin), capacity) : capacity;
    EXPERTD_ROLLED
    for (; turn < end - begin; turn += warps) {
      ClearRow(c, begin + turn, again);
      again = true;
    }
    turn -= end - begin;
  }
}

}  // namespace expertd
