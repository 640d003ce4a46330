// How the threads and warps of a grid share out work.
#pragma once

#include "kernels/protocol/block.h"

namespace expertd {

/// Rows are cut at multiples of this many values, so no cut falls within a block of scales.
constexpr int kGranule = 512;

/// The columns of a row that one warp moves.
struct Part {
  int first;
  int values;
};

/// Calls visit(row, part) on one warp for each part of each of `rows` rows. Rows are cut until each
/// warp of the first `blocks` blocks has about `shares` parts, so a single token keeps many busy.
template <class Team, class Visit>
EXPERTD_HD void ForEachPart(Context<Team>& c, int blocks, int rows, int shares, Visit visit) {
  if (c.team.block() >= blocks || rows == 0) return;
  const uint32_t hidden = c.shape().hidden;
  const uint32_t warps = blocks * c.team.warps();
  const uint32_t wanted = Max(warps * shares / rows, 1U);
  const uint32_t values = CeilDiv(CeilDiv<uint32_t>(hidden, kGranule), wanted) * kGranule;
  const uint32_t parts = CeilDiv(hidden, values);
  for (uint32_t item = c.team.warp() * blocks + c.team.block(); item < rows * parts;
       item += warps) {
    const uint32_t first = item % parts * values;
    visit(static_cast<int>(item / parts),
          Part{static_cast<int>(first), static_cast<int>(Min(values, hidden - first))});
    c.team.SyncWarp();
  }
}

/// Calls visit(rank, index, part) for the entries that block.round_starts gives each rank. The
/// order interleaves the ranks, so that all links are busy at once.
template <class Team, class Visit>
EXPERTD_HD void ForEachEntry(Context<Team>& c, int shares, Visit visit) {
  const int32_t* starts = c.block.round_starts;
  const uint32_t ranks = c.ranks();
  const uint32_t entries = starts[ranks];
  const uint32_t stride = CeilDiv(entries, ranks);
  const int turns = static_cast<int>(stride * ranks);
  ForEachPart(c, c.team.blocks(), turns, shares, [&](uint32_t turn, Part part) {
    const int entry = static_cast<int>(turn % ranks * stride + turn / ranks);
    if (entry >= static_cast<int>(entries)) return;
    int low = 0;
    for (int high = c.ranks(); high - low > 1;) {
      const int middle = (low + high) / 2;
      (starts[middle] <= entry ? low : high) = middle;
    }
    visit(low, entry - starts[low], part);
  });
}

/// Sets starts[r] to the sum of count(s) over s < r, for r up to the number of ranks.
template <class Team, class Count>
EXPERTD_HD void PrefixOverRanks(Context<Team>& c, int32_t* starts, Count count) {
  for (int rank = c.team.thread(); rank <= c.ranks(); rank += c.team.threads()) {
    int sum = 0;
    for (int before = 0; before < rank; ++before) sum += count(before);
    starts[rank] = sum;
  }
}

/// Calls use(i, load(i)) for each i below `count`, across the block, with several loads in flight.
template <class Team, class Load, class Use>
EXPERTD_HD void ForEachLoaded(Team& team, int count, Load load, Use use) {
  constexpr int kInFlight = 4;
  for (int first = team.thread(); first < count; first += kInFlight * team.threads()) {
    decltype(load(0)) values[kInFlight] = {};
    EXPERTD_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (const int i = first + n * team.threads(); i < count) values[n] = load(i);
    }
    EXPERTD_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (const int i = first + n * team.threads(); i < count) use(i, values[n]);
    }
  }
}

/// Calls visit(k) for each of a token's ids, across the warp, and then synchronises the warp.
template <class Team, class Visit>
EXPERTD_HD void ForEachId(Context<Team>& c, Visit visit) {
  for (int k = c.team.lane(); k < c.shape().topk; k += c.team.lanes()) visit(k);
  c.team.SyncWarp();
}

/// One bit for each of a token's ids for which test(k) holds.
template <class Team, class Test>
EXPERTD_HD uint32_t IdsWhere(Context<Team>& c, Test test) {
  uint32_t bits = 0;
  for (int k = 0; k < c.shape().topk; ++k) bits |= test(k) ? uint32_t{1} << k : 0;
  return bits;
}

/// The ids that have the same value as the id `k`.
template <class Team>
EXPERTD_HD uint32_t IdsLike(Context<Team>& c, const int32_t* values, int k) {
  const int32_t value = values[k];
  return IdsWhere(c, [&](int other) { return values[other] == value; });
}

}  // namespace expertd
