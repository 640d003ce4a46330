// The send half of a combine: the experts' rows go back towards the ranks that own the tokens.
#pragma once

#include "kernels/protocol/handle.h"
#include "kernels/protocol/publication.h"
#include "kernels/protocol/weights.h"

namespace expertd {

/// One round of a combine covers the same range of every owner's tokens.
struct CombineRound {
  int first_token;
  int tokens;
  /// Whether it is the only round.
  bool whole;
  /// Whether owners publish their weights, so that ranks with a fused call can sum early.
  bool weights_first;
  /// Whether this rank sends one row for each token.
  bool summed;
};

template <class Context>
EXPERTD_HD float* SlotWeights(const Context& c, std::byte* slot, int index) {
  return At<float>(slot, c.geometry.slot.records) + int64_t{index} * c.shape().topk;
}

/// Where the expanded layout's `x_weights` come back: in the slot's scales, since its records hold
/// the source's combine weights.
template <class Context>
EXPERTD_HD float* SlotRowWeights(const Context& c, std::byte* slot, int tokens, int index) {
  return At<float>(slot, c.geometry.slot.scales(tokens)) + int64_t{index} * c.shape().topk;
}

/// Gives each rank the weights of this rank's tokens, under a flag of their own.
template <class Context>
EXPERTD_HD void PublishWeights(Context& c, const CombineRound& round, int reader) {
  const int topk = c.shape().topk;
  const int tokens = Min(round.tokens, c.command.tokens - round.first_token);
  float* to = SlotWeights(c, c.slot_to(reader), 0);
  ForEachLoaded(
      c, tokens * topk, [&](int i) { return WeightOf(c, round.first_token * topk + i); },
      [&](int i, float weight) { to[i] = weight; });
  c.team.Sync();
  if (c.team.thread() == 0) StoreRelease(c.lane(reader).weight_flags[c.rank()], c.state.step + 1);
}

/// Waits for every owner's weights. An owner's publication also ends the wait: if it came without
/// weights, its header will fail the operation.
template <class Context>
EXPERTD_HD bool AwaitWeights(Context& c) {
  return AwaitRanks(c, [&](int owner) {
    return LoadAcquire(c.lane(c.rank()).weight_flags[owner]) > c.state.step ||
           HasPublished(c, owner);
  });
}

template <class Context>
EXPERTD_HD int TokenOfEntry(const Context& c, int entry) {
  const uint64_t received = c.geometry.handle.received;
  if (c.by_token()) return InHandle<int32_t>(c, received)[entry];
  return InHandle<Received>(c, received)[int64_t{entry} * c.shape().topk].token;
}

/// The first of an owner's entries whose token is at least `token`. Entries are sorted by token.
template <class Context>
EXPERTD_HD int FirstEntryFrom(const Context& c, int owner, int token) {
  int low = c.block.starts[owner];
  int high = c.block.starts[owner + 1];
  EXPERTD_ROLLED
  while (low < high && token != 0) {
    const int middle = low + (high - low) / 2;
    TokenOfEntry(c, middle) < token ? low = middle + 1 : high = middle;
  }
  return low;
}

/// Sets block.begins and block.ends to each owner's entries in a round. It ends in a barrier.
template <class Context>
EXPERTD_HD void FindRoundEntries(Context& c, const CombineRound& round) {
  auto& block = c.block;
  if (!round.whole) c.team.Sync();
  ForEach(c.team, c.ranks(), [&](int owner) {
    block.begins[owner] = round.first_token == 0 ? block.starts[owner] : block.ends[owner];
    block.ends[owner] =
        round.whole
            ? block.starts[owner + 1]
            : Max(FirstEntryFrom(c, owner, round.first_token + round.tokens), block.begins[owner]);
  });
  c.team.Sync();
}

/// Where `owner` finds its token-layout rows. A rank reads its own rows straight from `x` only in a
/// fused call whose sums do not overwrite `x`.
template <class Context>
EXPERTD_HD Where WhereFor(const Context& c, int owner) {
  if (c.by_token() && owner == c.rank() && c.receives() && c.command.in_place == 0)
    return Where::kOwn;
  return c.where();
}

template <class Context>
EXPERTD_HD uint64_t CombineRowsOffset(const Context& c, const CombineRound& round) {
  return c.slot_offset(c.rank()) + c.geometry.slot.rows(round.tokens);
}

template <class Context>
EXPERTD_HD Extent CombineExtent(const Context& c, const CombineRound& round, int owner) {
  Extent extent{WhereFor(c, owner), round.summed ? 1 : 0, round.first_token, round.tokens};
  extent.entries = EntriesFrom(c, owner);
  const bool in_place = c.where() == Where::kZeroCopy || c.geometry.rows == 0;
  extent.rounds = in_place && c.command.buffers[kXWeights] == 0 ? 0 : 1;
  if (extent.where == Where::kPushed) {
    extent.row_stride = static_cast<int32_t>(c.geometry.slot.row_stride);
    extent.rows = CombineRowsOffset(c, round);
  } else {
    extent.row_stride = c.geometry.x_stride;
    extent.rows = c.command.buffers[kX] - reinterpret_cast<uint64_t>(c.view.window(c.rank())) +
                  static_cast<uint64_t>(c.block.starts[owner]) * extent.row_stride;
  }
  return extent;
}

/// The tokens of a chunk, counted from the round's first. An entry of the chunk that names any
/// other token is corrupt, and its row could land on a row that the owner is summing.
struct ChunkTokens {
  int first;
  int count;

  EXPERTD_HD bool has(int64_t index) const { return InRange(index - first, count); }
};

/// Pushes a row of the token layout, and its weights if those travel, to its token's place.
template <class Context>
EXPERTD_HD void ReturnRow(Context& c, const CombineRound& round, ChunkTokens tokens, int owner,
                          int entry, Part part) {
  const Geometry& g = c.geometry;
  const auto prepare = [&] {
    const int64_t index = int64_t{TokenOfEntry(c, entry)} - round.first_token;
    const bool sound = tokens.has(index);
    if (!sound) FailCorrupt(c, c.rank());
    const uint64_t offset =
        CombineRowsOffset(c, round) + index * g.slot.row_stride + 2 * part.first;
    const float* weights = c.template buffer<float>(kXWeights);
    ForEachId(c, [&](int k) {
      if (k == 0) c.warp().terms[0].row = sound ? c.view.window(owner) + offset : nullptr;
      if (!sound || weights == nullptr || part.first != 0) return;
      SlotWeights(c, c.slot_to(owner), static_cast<int>(index))[k] =
          weights[int64_t{entry} * c.shape().topk + k];
    });
  };
  if (WhereFor(c, owner) != Where::kPushed) return prepare();
  const std::byte* from = c.buffer(kX) + int64_t{entry} * g.x_stride + 2 * part.first;
  c.team.CopyRow(c.warp(), 1, from, 2 * part.values, prepare);
}

/// Lists in warp.terms the local experts' output rows for an entry's token, in the order of its
/// ids: a row for each id if they are to be `summed`, else each distinct row. Sets warp.token, and
/// returns the number of rows, or 0 if the handle is out of range.
template <class Context>
EXPERTD_HD int ListExpertRows(Context& c, int entry, Part part, bool summed, bool prefetches) {
  constexpr int kPrefetchedBytes = 4096;
  const Geometry& g = c.geometry;
  WarpState& warp = c.warp();
  const int topk = c.shape().topk;
  const Received* received = InHandle<Received>(c, g.handle.received) + int64_t{entry} * topk;
  ForEachId(c, [&](int k) {
    const Received id = received[k];
    if (k == 0) warp.token = id.token;
    warp.rows[k] = id.row;
  });
  ForEachId(c, [&](int k) {
    warp.first_alike[k] = static_cast<int8_t>(LowestBit(c.team.IdsLike(topk, warp.rows, k)));
  });
  const uint32_t used = c.team.IdsWhere(topk, [&](int k) {
    return InRange(warp.rows[k], g.rows) && (summed || warp.first_alike[k] == k);
  });
  const uint32_t stray =
      c.team.IdsWhere(topk, [&](int k) { return warp.rows[k] < -1 || warp.rows[k] >= g.rows; });
  if (stray != 0 || (!summed && PopCount(used) > g.unsummed_rows)) return 0;
  ForEachId(c, [&](int k) {
    if ((used >> k & 1) == 0) return;
    std::byte* row = c.buffer(kX) + int64_t{warp.rows[k]} * g.x_stride + 2 * part.first;
    const Fold fold = used >> k == 1 ? Fold::kClose : Fold::kOpen;
    warp.terms[PopCount(used & BitsBelow(k))] = {row, 1.0F, fold, static_cast<int16_t>(k)};
    if (prefetches) c.team.PrefetchRow(row, Min(2 * part.values, kPrefetchedBytes));
  });
  return PopCount(used);
}

/// After ListExpertRows() in the expanded layout: copies each id's `x_weights`, or 0 for an id that
/// has no row on this rank.
template <class Context>
EXPERTD_HD void CopyRowWeights(Context& c, float* to) {
  const int32_t* rows = c.warp().rows;
  const float* from = c.template buffer<float>(kXWeights);
  ForEachId(c, [&](int k) { to[k] = rows[k] < 0 ? 0.0F : from[rows[k]]; });
}

/// Lists the weighted sum of an entry's rows, or pushes each row. `early` means that the weights
/// have not yet been awaited, so the rows are prefetched to keep the memory busy during that wait.
template <class Context>
EXPERTD_HD void ReturnExpertRows(Context& c, const CombineRound& round, ChunkTokens tokens,
                                 int owner, int entry, Part part, bool early) {
  const Geometry& g = c.geometry;
  WarpState& warp = c.warp();
  const int count = ListExpertRows(c, entry, part, round.summed, round.summed && early);
  const int64_t index = int64_t{warp.token} - round.first_token;
  if (!tokens.has(index) || count == 0) return FailCorrupt(c, c.rank());
  if (IsExpanded(c) && c.command.buffers[kXWeights] != 0 && part.first == 0) {
    CopyRowWeights(c, SlotRowWeights(c, c.slot_to(owner), round.tokens, static_cast<int>(index)));
  }
  const float* weights = SlotWeights(c, c.slot_from(owner), static_cast<int>(index));
  std::byte* to = c.view.window(owner) + CombineRowsOffset(c, round) + 2 * part.first +
                  index * (round.summed ? 1 : g.unsummed_rows) * g.slot.row_stride;
  if (round.summed) {
    if (c.team.lane_id() == 0) warp.sum = {to, count, part.values, true, 0, weights};
  } else {
    c.team.GatherRows(warp, count, 2 * part.values, to, g.slot.row_stride);
  }
}

/// The parts of a round that are sent, and summed, one after another. Their tables lie in
/// block.counts, which only a dispatch needs.
struct CombineChunks {
  int count;
  /// The tokens in each chunk but the last.
  int tokens;

  /// [chunks + 1][owner]: the owner's first entry in the chunk.
  template <class Context>
  EXPERTD_HD static int32_t* begins(const Context& c, int chunk) {
    static_assert((2 * kMaxCombineChunks + 1) * (kMaxNodeRanks + 1) <= kMaxExperts);
    return reinterpret_cast<int32_t*>(c.block.counts) + chunk * (c.ranks() + 1);
  }
  /// [chunks][owners + 1]: how many entries the chunk sends to the earlier owners.
  template <class Context>
  EXPERTD_HD static int32_t* starts(const Context& c, int chunk) {
    return begins(c, kMaxCombineChunks + 1 + chunk);
  }
};

/// Publishes the round's headers and any weights, fills the chunks' tables, and ends in a barrier.
template <class Context>
EXPERTD_HD void OpenRound(Context& c, const CombineRound& round, const CombineChunks& chunks) {
  ForEachOwnPeer(c, c.ranks(), [&](int owner) {
    if (round.weights_first) PublishWeights(c, round, owner);
    if (c.team.thread() != 0) return;
    WriteHeader(c, owner, CombineExtent(c, round, owner), {});
    if (chunks.count > 1)
      c.team.Announce(c.lane(owner).progress[c.rank()], ProgressAfter(c.state.step, 0));
  });
  if (!round.whole) c.team.Sync();
  ForEachOnLastThreads(c.team, (chunks.count + 1) * c.ranks(), [&](int i) {
    const int chunk = c.geometry.by_ranks.Into(i);
    const int owner = i - chunk * c.ranks();
    const bool ends = chunk == chunks.count;
    const int token = round.first_token + (ends ? round.tokens : chunk * chunks.tokens);
    chunks.begins(c, chunk)[owner] =
        ends && round.whole ? c.block.starts[owner + 1] : FirstEntryFrom(c, owner, token);
  });
  c.team.Sync();
  ForEach(c.team, chunks.count, [&](int chunk) {
    int32_t* starts = chunks.starts(c, chunk);
    starts[0] = 0;
    EXPERTD_ROLLED
    for (int owner = 0; owner < c.ranks(); ++owner) {
      const bool moves = WhereFor(c, owner) == Where::kPushed || c.command.buffers[kXWeights] != 0;
      const int entries = chunks.begins(c, chunk + 1)[owner] - chunks.begins(c, chunk)[owner];
      starts[owner + 1] = starts[owner] + (moves ? Max(entries, 0) : 0);
    }
  });
  c.team.Sync();
}

/// Whether a rank that sums early has waited for the round's weights, and has got them.
enum class Weights { kUnknown, kHere, kAbsent };

/// Sends the rows of a chunk, and announces them to the owners. With several chunks there is no
/// block barrier once the weights have come, since warps that have been summing lag behind.
template <class Context>
EXPERTD_HD void SendChunk(Context& c, const CombineRound& round, const CombineChunks& chunks,
                          int chunk, Weights& weights) {
  auto& team = c.team;
  const bool sums = round.summed && !c.by_token();
  const bool ends = chunk == chunks.count - 1;
  const ChunkTokens tokens{chunk * chunks.tokens,
                           Min(chunks.tokens, round.tokens - chunk * chunks.tokens)};
  const auto await_weights = [&] {
    if (weights == Weights::kUnknown) weights = AwaitWeights(c) ? Weights::kHere : Weights::kAbsent;
  };
  if (sums) ClearSum(c);
  // A chunk does not divide evenly among the warps, so the warps with an extra row rotate.
  ForEachEntry(
      c, chunks.starts(c, chunk), 3 * chunk % team.warps(),
      [&](int owner, int index, Part part) {
        const int entry = chunks.begins(c, chunk)[owner] + index;
        if (c.by_token()) return ReturnRow(c, round, tokens, owner, entry, part);
        ReturnExpertRows(c, round, tokens, owner, entry, part, weights == Weights::kUnknown);
      },
      [&](bool last) {
        if (!sums) return;
        await_weights();
        if (weights == Weights::kAbsent) return;
        WarpState& warp = c.warp();
        ForEachId(c, [&](int i) {
          if (i < warp.sum.terms) warp.terms[i].weight = warp.sum.weights[warp.terms[i].origin];
        });
        WorkOffSums(c, last && chunks.count == 1);
      });
  if (weights == Weights::kAbsent) return;
  if (chunks.count == 1) {
    RaiseFlags(c);
  } else {
    team.DrainRows();
    team.SyncWarp();
    const uint64_t sent = ProgressAfter(c.state.step, (chunk + 1) * chunks.tokens);
    AnnounceIfLast(
        c, c.lane(c.rank()).published[chunk], team.blocks() * team.warps(), [&](int owner) {
          LaneControl& lane = c.lane(owner);
          team.Announce(
              ends ? lane.flags[c.state.step % kDepth][c.rank()] : lane.progress[c.rank()],
              ends ? FlagAfter(c.state.step) : sent);
          if (ends && owner == c.rank()) PostProgress(c);
        });
  }
  // A peer that still waits for weights does not raise its flag. This rank waits for the weights
  // too, so that a timeout blames the late owner and not that peer.
  if (ends && sums) await_weights();
}

/// Publishes only that this rank cannot take part.
template <class Context>
EXPERTD_HD void SendFault(Context& c, const Fault& fault) {
  ForEachOwnPeer(c, c.ranks(), [&](int owner) {
    if (c.team.thread() == 0) WriteHeader(c, owner, {WhereFor(c, owner)}, fault);
  });
  RaiseFlags(c);
}

}  // namespace expertd
