// How the threads and warps of a grid share out work.
#pragma once

#include "kernels/protocol/block.h"

namespace expertd {

/// Calls visit(i) for each i below `count`, across the block.
template <class Team, class Index, class Visit>
EXPERTD_HD void ForEach(Team& team, Index count, Visit visit) {
  EXPERTD_ROLLED
  for (Index i = team.thread(); i < count; i += team.threads()) visit(i);
}

/// The same, from the last thread down, so that it overlaps with a short ForEach().
template <class Team, class Visit>
EXPERTD_HD void ForEachOnLastThreads(Team& team, int count, Visit visit) {
  EXPERTD_ROLLED
  for (int i = team.threads() - 1 - team.thread(); i < count; i += team.threads()) visit(i);
}

/// The columns of a row that one warp moves. No cut falls within a block of scales.
struct Part {
  int first;
  int values;
};

/// Calls visit(row, part) on one warp for each part of each of `rows` rows. Rows are halved while
/// each warp of the first `blocks` blocks has at most `shares` parts, so one token keeps many busy.
template <class Team, class Visit>
EXPERTD_HD void ForEachPart(Context<Team>& c, int blocks, int rows, int shares, Visit visit) {
  constexpr int kFewestValues = 512;
  if (c.team.block() >= blocks || rows == 0) return;
  const int hidden = c.shape().hidden;
  const int warps = blocks * c.team.warps();
  int cuts = BitWidth(warps * shares) - BitWidth(rows);
  if (cuts > 0 && rows << cuts > warps * shares) --cuts;
  cuts = Max(Min(cuts, BitWidth((hidden - 1) / kFewestValues)), 0);
  const int values = (((hidden - 1) / kScaleBlock >> cuts) + 1) * kScaleBlock;
  EXPERTD_ROLLED
  for (int item = c.team.warp() * blocks + c.team.block(); item < rows << cuts; item += warps) {
    const int first = static_cast<int>(item & BitsBelow(cuts)) * values;
    if (first < hidden) visit(item >> cuts, Part{first, Min(values, hidden - first)});
    c.team.SyncWarp();
  }
}

/// Calls visit(rank, index, part) for the entries that block.round_starts gives each rank. It walks
/// the list at several places at once, so that the links to all ranks are busy.
template <class Team, class Visit>
EXPERTD_HD void ForEachEntry(Context<Team>& c, int shares, Visit visit) {
  const int32_t* starts = c.block.round_starts;
  const int entries = starts[c.ranks()];
  const int places = BitWidth(c.ranks() - 1);
  const int stride = static_cast<int>((entries + BitsBelow(places)) >> places);
  ForEachPart(c, c.team.blocks(), stride << places, shares, [&](int turn, Part part) {
    const int entry = static_cast<int>(turn & BitsBelow(places)) * stride + (turn >> places);
    if (entry >= entries) return;
    int rank = 0;
    EXPERTD_ROLLED
    for (int step = 1 << places >> 1; step != 0; step >>= 1) {
      if (starts[Min(rank + step, c.ranks())] <= entry) rank += step;
    }
    visit(rank, entry - starts[rank], part);
  });
}

/// Sets starts[r] to the sum of count(s) over s < r, for r up to the number of ranks.
template <class Team, class Count>
EXPERTD_HD void PrefixOverRanks(Context<Team>& c, int32_t* starts, Count count) {
  ForEach(c.team, c.ranks() + 1, [&](int rank) {
    int sum = 0;
    EXPERTD_ROLLED
    for (int before = 0; before < rank; ++before) sum += count(before);
    starts[rank] = sum;
  });
}

/// Calls use(i, load(i)) for each i below `count`, across the block, with several loads in flight.
template <class Team, class Load, class Use>
EXPERTD_HD void ForEachLoaded(Team& team, int count, Load load, Use use) {
  constexpr int kInFlight = 4;
  EXPERTD_ROLLED
  for (int first = team.thread(); first < count; first += kInFlight * team.threads()) {
    decltype(load(0)) values[kInFlight] = {};
    EXPERTD_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (const int i = first + n * team.threads(); i < count) values[n] = load(i);
    }
    // Shifting the values down keeps them in registers with one copy of `use`.
    const int end = Min(count, first + kInFlight * team.threads());
    EXPERTD_ROLLED
    for (int i = first; i < end; i += team.threads()) {
      use(i, values[0]);
      EXPERTD_UNROLL
      for (int n = 1; n < kInFlight; ++n) values[n - 1] = values[n];
    }
  }
}

/// Calls visit(k) for each of a token's ids, across the warp, and then synchronises the warp.
template <class Team, class Visit>
EXPERTD_HD void ForEachId(Context<Team>& c, Visit visit) {
  for (int k = c.team.lane(); k < c.shape().topk; k += c.team.lanes()) {
    visit(k);
    if (c.team.lanes() >= kMaxTopk) break;
  }
  c.team.SyncWarp();
}

}  // namespace expertd
