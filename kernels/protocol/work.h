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

/// ForEach() from the last thread down, so that it overlaps with a short ForEach().
template <class Team, class Visit>
EXPERTD_HD void ForEachOnLastThreads(Team& team, int count, Visit visit) {
  EXPERTD_ROLLED
  for (int i = team.threads() - 1 - team.thread(); i < count; i += team.threads()) visit(i);
}

/// ForEach() from the warp `first` on, so that several short loops overlap.
template <class Team, class Visit>
EXPERTD_HD void ForEachFromWarp(Team& team, int first, int count, Visit visit) {
  const int threads = team.threads();
  const int own = team.thread() - Min(first, team.warps() - 1) * team.warp_size();
  EXPERTD_ROLLED
  for (int i = own < 0 ? own + threads : own; i < count; i += threads) visit(i);
}

/// The columns of a row that one warp moves. No cut falls within a block of scales.
struct Part {
  int first;
  int values;
};

/// Calls visit(row, part) on one warp for each part of each of `rows` rows. After each wave, all
/// the block's warps call after(last), where `last` means that the block has no further wave. Rows
/// are cut into parts while the first `blocks` blocks have spare warps, so that even one token
/// keeps many warps busy. The warp `lead` takes the first row.
template <class Context, class Visit, class After>
EXPERTD_HD void ForEachPart(Context& c, int blocks, int rows, Visit visit, After after,
                            int lead = 0) {
  constexpr int kFewestValues = 256;
  if (c.team.block() >= blocks || rows == 0) return;
  const int hidden = c.shape().hidden;
  const int warps = blocks * c.team.warps();
  const int parts = Max(Min(SmallQuotient(warps, rows), CeilDiv(hidden, kFewestValues)), 1);
  const int values = (SmallQuotient((hidden - 1) / kScaleBlock, parts) + 1) * kScaleBlock;
  EXPERTD_ROLLED
  for (int wave = c.team.block(); wave < rows * parts; wave += warps) {
    const int item =
        wave + (c.team.warp() - lead + (c.team.warp() < lead ? c.team.warps() : 0)) * blocks;
    const int row = parts == 1 ? item : SmallQuotient(item, parts);
    const int first = (item - row * parts) * values;
    if (row < rows && first < hidden) visit(row, Part{first, Min(values, hidden - first)});
    c.team.SyncWarp();
    after(wave + warps >= rows * parts);
  }
}

/// Adds up what is left of the warp's Sum. Tokens have unequal numbers of terms, so in the `last`
/// wave a warp that has finished takes pieces of other warps' sums.
template <class Context>
EXPERTD_HD void WorkOffSums(Context& c, bool last) {
  auto& team = c.team;
  if (last) team.Sync();
  WarpState* warps = c.block.warps;
  EXPERTD_ROLLED
  for (int from = team.warp();;) {
    Sum& sum = warps[from].sum;
    if (sum.values != 0) {
      const int piece = team.SumPiece(sum.terms);
      const int first =
          team.OnOneLane([&] { return static_cast<int>(BlockAdd(sum.taken, piece)); });
      if (first < sum.values) team.SumRows(warps[from], first, Min(piece, sum.values - first));
      if (first + piece < sum.values) continue;
    }
    if (!last) break;
    const uint32_t open = team.IdsWhere(team.warps(), [&](int warp) {
      return BlockLoad(warps[warp].sum.taken) < static_cast<uint32_t>(warps[warp].sum.values);
    });
    if (open == 0) break;
    from = LowestBit(open >> from != 0 ? open >> from << from : open);
  }
  team.SyncWarp();
}

/// Leaves the warp with nothing to add up. No other warp may be helping with its last Sum.
template <class Context>
EXPERTD_HD void ClearSum(Context& c) {
  if (c.team.lane_id() == 0) c.warp().sum = {};
  c.team.SyncWarp();
}

/// Calls visit(rank, index, part) for the entries that each rank has, which begin at its `starts`.
/// It walks the list at several places at once, so that the links to all ranks are busy.
template <class Context, class Visit, class After>
EXPERTD_HD void ForEachEntry(Context& c, const int32_t* starts, int lead, Visit visit,
                             After after) {
  const int entries = starts[c.ranks()];
  const int places = BitWidth(c.ranks() - 1);
  const int stride = static_cast<int>((entries + BitsBelow(places)) >> places);
  ForEachPart(
      c, c.team.blocks(), stride << places,
      [&](int turn, Part part) {
        const int entry = static_cast<int>(turn & BitsBelow(places)) * stride + (turn >> places);
        if (entry >= entries) return;
        int rank = 0;
        EXPERTD_ROLLED
        for (int step = 1 << places >> 1; step != 0; step >>= 1) {
          if (starts[Min(rank + step, c.ranks())] <= entry) rank += step;
        }
        visit(rank, entry - starts[rank], part);
      },
      after, lead);
}

template <class Context, class Visit, class After>
EXPERTD_HD void ForEachEntry(Context& c, Visit visit, After after) {
  ForEachEntry(c, c.block.round_starts, 0, visit, after);
}

/// The entries that this rank has from another, in the whole batch.
template <class Context>
EXPERTD_HD int EntriesFrom(const Context& c, int rank) {
  return c.block.starts[rank + 1] - c.block.starts[rank];
}

/// Sets starts[r] to the sum of count(s) over s < r, for r up to the number of ranks.
template <class Context, class Count>
EXPERTD_HD void PrefixOverRanks(Context& c, int32_t* starts, Count count) {
  ForEach(c.team, c.ranks() + 1, [&](int rank) {
    int sum = 0;
    EXPERTD_ROLLED
    for (int before = 0; before < rank; ++before) sum += count(before);
    starts[rank] = sum;
  });
}

/// Calls use(i, load(i)) for each i below `count`, across the block, with several loads in flight.
/// `kBrief` unrolls `use` too, which pays if it has few instructions.
template <bool kBrief = false, class Context, class Load, class Use>
EXPERTD_HD void ForEachLoaded(Context& c, int count, Load load, Use use) {
  constexpr int kInFlight = 8;
  auto& team = c.team;
  EXPERTD_ROLLED
  for (int first = team.thread(); first < count; first += kInFlight * team.threads()) {
    decltype(load(0)) values[kInFlight] = {};
    EXPERTD_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (const int i = first + n * team.threads(); i < count) values[n] = load(i);
    }
    if constexpr (kBrief) {
      EXPERTD_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        if (const int i = first + n * team.threads(); i < count) use(i, values[n]);
      }
      continue;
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

/// Prefetches the handle, weights and ids, whose loads would otherwise be serial. Of a large buffer
/// it takes lines throughout, so that the misses of the TLB overlap.
template <class Context>
EXPERTD_HD void PrefetchRouting(Context& c) {
  auto& team = c.team;
  const Command& command = c.command;
  constexpr uint64_t kLineBytes = 128;
  constexpr int kMaxLines = 64;
  const auto prefetch = [&](Buffer buffer, uint64_t bytes) {
    const uint64_t at = team.thread() * Max(kLineBytes, bytes / kMaxLines);
    if (command.buffers[buffer] == 0 || at >= bytes) return;
    team.Prefetch(command.buffer(buffer) + at);
  };
  const uint64_t ids = static_cast<uint64_t>(command.tokens) * command.shape.topk;
  if (c.op() == Op::kCombine) {
    prefetch(kHandle, c.geometry.handle.bytes);
    prefetch(kWeights, ids * sizeof(float));
  }
  prefetch(kIds, ids * (command.id_type == IdType::kInt64 ? 8 : 4));
}

/// Calls visit(k) for each of a token's ids, across the warp, and then synchronises the warp.
template <class Context, class Visit>
EXPERTD_HD void ForEachId(Context& c, Visit visit) {
  for (int k = c.team.lane_id(); k < c.shape().topk; k += c.team.warp_size()) {
    visit(k);
    if (c.team.warp_size() >= kMaxTopk) break;
  }
  c.team.SyncWarp();
}

}  // namespace expertd
