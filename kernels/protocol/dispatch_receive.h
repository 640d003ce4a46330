// The receive half of a dispatch: each row is read once, and written to all its places.
#pragma once

#include "kernels/protocol/handle.h"
#include "kernels/protocol/places.h"
#include "kernels/protocol/publication.h"

namespace expertd {

/// Checks what an extent says of its source's whole batch. Under the policy `mask` a batch has only
/// one round.
template <class Context>
EXPERTD_HD bool IsInBounds(const Context& c, const Extent& e) {
  const int max_tokens = c.shape().max_tokens != 0 ? c.shape().max_tokens : kMaxTokens;
  return InRange(e.batch_tokens, max_tokens + 1) && InRange(e.batch_entries, e.batch_tokens + 1) &&
         InRange(e.rounds, c.masks() ? 2 : kMaxTokens + 1);
}

template <class Context>
EXPERTD_HD bool SoundDispatchExtent(const Context& c, const Extent& e) {
  const Geometry& g = c.geometry;
  if (!IsInBounds(c, e) || !InRange(e.tokens, e.batch_tokens + 1) ||
      !InRange(e.first_token, e.batch_tokens - e.tokens + 1) || !InRange(e.entries, e.tokens + 1) ||
      !InRange(e.first_entry, e.batch_tokens + 1) ||
      g.slot.scales(e.entries) > c.view.layout.slot_bytes) {
    return false;
  }
  const uint64_t scale_span = ((g.scale_words - 1) * uint64_t{1} * e.scale_word_stride + 1) * 4;
  return InWindow(c.view, e.rows, e.tokens, e.row_stride, g.row_bytes) &&
         ((e.rows | e.row_stride) & 7) == 0 &&
         (g.scale_words == 0 ||
          (e.scale_word_stride >= 0 && (e.scales & 3) == 0 &&
           InWindow(c.view, e.scales, e.tokens, int64_t{4} * e.scale_row_stride, scale_span)));
}

/// Loads each source's totals for each local expert.
template <class Context>
EXPERTD_HD void LoadTotals(Context& c) {
  const int experts = LocalExperts(c);
  ForEach(c.team, c.ranks() * experts, [&](int i) {
    const int source = c.geometry.experts.by_count(c.rank()).Into(i);
    const uint32_t* totals = At<uint32_t>(c.slot_from(source), kHeaderBytes);
    c.block.counts[i] = c.lacks(source) ? 0 : totals[i - source * experts];
  });
}

/// Sums the totals over sources, which fixes the place of every row of the batch.
template <class Context>
EXPERTD_HD void PlaceSources(Context& c) {
  const int experts = LocalExperts(c);
  ForEachOnLastThreads(c.team, experts, [&](int expert) {
    uint32_t sum = 0;
    EXPERTD_ROLLED
    for (int source = 0; source < c.ranks(); ++source) {
      sum = c.block.counts[source * experts + expert] += sum;
    }
  });
  PrefixOverRanks(c, c.block.starts, [&](int s) { return c.block.sources[s].batch_entries; });
  PackExperts(c);
}

template <class Context>
EXPERTD_HD void StoreOutId(Context& c, int64_t index, int expert) {
  // In a step that fails, blocks may differ on where the padding begins. The closing block then
  // writes all ids again.
  if (c.command.id_type == IdType::kInt64) {
    StoreAlike(c.template buffer<int64_t>(kOutIds)[index], expert);
  } else {
    StoreAlike(c.template buffer<int32_t>(kOutIds)[index], expert);
  }
}

/// Notes the id `k` of an entry in the warp's state: the token, the expert, the weight and the row,
/// which in the expert layout counts from that expert's first. An id that leads nowhere has -1.
template <class Context>
EXPERTD_HD void PlaceChoice(Context& c, int source, int entry, int k, const Choice choice) {
  WarpState& warp = c.warp();
  int expert = choice.expert;
  int64_t row = c.by_token() && k == 0 ? entry : -1;
  bool sound = expert == -1 || InRange(expert, LocalExperts(c));
  if (sound && expert >= 0 && !c.by_token()) {
    row = int64_t{RowsBefore(c, source, expert)} + choice.position;
    sound = InRange(row, c.geometry.capacity);
  }
  if (!sound) {
    FailCorrupt(c, source);
    expert = -1;
    row = -1;
  }
  if (k == 0) warp.token = choice.token;
  warp.experts[k] = expert;
  warp.rows[k] = static_cast<int32_t>(row);
  warp.weights[k] = expert >= 0 || c.command.whole_weights != 0 ? choice.weight : 0.0F;
}

template <class Context>
EXPERTD_HD void LoadEntry(Context& c, int source, int index, int entry) {
  const Choice* choices =
      At<Choice>(c.slot_from(source), c.geometry.slot.records) + int64_t{index} * c.shape().topk;
  ForEachId(c, [&](int k) { PlaceChoice(c, source, entry, k, choices[k]); });
}

/// The index, in the whole layout, of the row that the id `k` leads to.
template <class Context>
EXPERTD_HD int64_t LayoutRow(const Context& c, int k) {
  const WarpState& warp = c.warp();
  return warp.rows[k] + (ByExpert(c) ? int64_t{warp.experts[k]} * c.geometry.capacity : 0);
}

/// Gives a row of the expanded layout the weights of the ids that lead to it. All ids call this.
template <class Context>
EXPERTD_HD void DeliverRowWeight(Context& c, int k) {
  const WarpState& warp = c.warp();
  const uint32_t alike = c.team.IdsLike(c.shape().topk, warp.rows, k);
  if (warp.rows[k] < 0 || LowestBit(alike) != k) return;
  float weight = warp.weights[k];
  EXPERTD_ROLLED
  for (uint32_t ids = alike & (alike - 1); ids != 0; ids &= ids - 1) {
    weight += warp.weights[LowestBit(ids)];
  }
  c.template buffer<float>(kOutWeights)[warp.rows[k]] = weight;
}

/// Writes an entry's routing to the handle and to the optional outputs.
template <class Context>
EXPERTD_HD void DeliverRouting(Context& c, int entry) {
  const WarpState& warp = c.warp();
  const Command& command = c.command;
  const bool fills_handle = !c.reuses_handle();
  ForEachId(c, [&](int k) {
    const int64_t index = int64_t{entry} * c.shape().topk + k;
    const bool placed = warp.rows[k] >= 0;
    if (IsExpanded(c) && command.buffers[kOutWeights] != 0) DeliverRowWeight(c, k);
    if (placed && command.buffers[kOutTokens] != 0) {
      // Two ids that name one expert lead to one row.
      StoreAlike(command.buffer<int32_t>(kOutTokens)[LayoutRow(c, k)], warp.token);
    }
    if (!c.by_token()) {
      const Received received{warp.token, placed ? static_cast<int32_t>(LayoutRow(c, k)) : -1};
      if (fills_handle) InHandle<Received>(c, c.geometry.handle.received)[index] = received;
      return;
    }
    if (k == 0 && fills_handle)
      InHandle<int32_t>(c, c.geometry.handle.received)[entry] = warp.token;
    if (command.buffers[kOutIds] != 0) StoreOutId(c, index, warp.experts[k]);
    if (command.buffers[kOutWeights] != 0)
      command.buffer<float>(kOutWeights)[index] = warp.weights[k];
  });
}

/// Writes a row's scales beside each of its first `places` places.
template <class Context>
EXPERTD_HD void DeliverScales(Context& c, const uint32_t* from, int word_stride, int places) {
  const WarpState& warp = c.warp();
  const int words = c.geometry.scale_words;
  const ScaleLayout layout = c.command.scale_layout;
  const OutScales<Context> out(c);
  const int packed = out.words();
  const auto load = [&](int column) {
    if (layout != ScaleLayout::kUe8m0) return from[int64_t{column} * word_stride];
    uint32_t exponents = 0;
    EXPERTD_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      const int64_t word = 4 * column + byte;
      if (word < words) exponents |= (from[word * word_stride] >> 23 & 0xff) << 8 * byte;
    }
    return exponents;
  };
  const int64_t column_step = out.word_step();
  const uint32_t placed = c.team.IdsWhere(places, [&](int k) { return warp.rows[k] >= 0; });
  EXPERTD_ROLLED
  for (int column = c.team.lane_id(); column < packed; column += 2 * c.team.warp_size()) {
    const int second = column + c.team.warp_size();
    const uint32_t values[2] = {load(column), second < packed ? load(second) : 0};
    EXPERTD_ROLLED
    for (uint32_t ids = placed; ids != 0; ids &= ids - 1) {
      const int k = LowestBit(ids);
      uint32_t* to = out.row(warp.experts[k], warp.rows[k]);
      to[column * column_step] = values[0];
      if (second < packed) to[second * column_step] = values[1];
    }
  }
}

/// Writes a part of the loaded entry's `row` to all its places, and with the first part its routing
/// and its `scales`. The row may be one that the team has `fetched`.
template <class Context>
EXPERTD_HD void DeliverEntry(Context& c, int entry, Part part, const std::byte* row,
                             const uint32_t* scales, int scale_word_stride, bool fetched = false) {
  const Geometry& g = c.geometry;
  WarpState& warp = c.warp();
  const int places = c.by_token() ? 1 : c.shape().topk;
  const int64_t row_bytes = g.row_bytes;
  const int offset = BytesOfValues(c, part.first);
  const auto prepare = [&]() EXPERTD_INLINED {
    ForEachId(c, [&](int k) {
      warp.terms[k].row =
          warp.rows[k] < 0 ? nullptr : c.buffer(kOut) + LayoutRow(c, k) * row_bytes + offset;
    });
    if (part.first != 0) return;
    DeliverRouting(c, entry);
    if (g.scale_words != 0) DeliverScales(c, scales, scale_word_stride, places);
  };
  c.team.CopyRow(warp, places, row + offset, BytesOfValues(c, part.values), prepare, fetched);
}

/// Where a source has a token's row and scales. `row` is null for a token outside its extent.
template <class Context>
EXPERTD_HD SourceRow RowOfToken(const Context& c, int source, int token) {
  const Extent& extent = c.block.sources[source];
  const int64_t index = int64_t{token} - extent.first_token;
  if (!InRange(index, extent.tokens)) return {};
  std::byte* window = WindowOf(c, source, extent);
  return {window + extent.rows + index * extent.row_stride,
          At<uint32_t>(window, extent.scales) + index * extent.scale_row_stride,
          extent.scale_word_stride};
}

/// How many rows a warp has in flight. If rows are short, it takes several to keep a link full.
template <class Context>
EXPERTD_HD int RowsInFlight(const Context& c) {
  const int rows =
      Min(c.team.RowsAtOnce(c.geometry.row_bytes, c.geometry.scale_words), kMaxRowsInFlight);
  uint32_t odd = c.geometry.row_bytes;
  EXPERTD_ROLLED
  for (int source = 0; source < c.ranks() && rows > 1; ++source) {
    odd |= static_cast<uint32_t>(c.block.sources[source].rows) | c.block.sources[source].row_stride;
  }
  return odd % 16 == 0 ? Max(rows, 1) : 1;
}

template <class Context>
EXPERTD_HD void DeliverRows(Context& c) {
  const Geometry& g = c.geometry;
  WarpState& warp = c.warp();
  const int most = RowsInFlight(c);
  int waiting = 0;
  Part part{};
  const auto fetches = [&] { return most > 1 && part.values == c.shape().hidden; };
  ForEachEntry(
      c,
      [&](int source, int index, Part own) {
        part = own;
        if (c.team.lane_id() == 0) warp.waiting[waiting] = {source, index};
        if (fetches()) {
          const Choice* choices = At<Choice>(c.slot_from(source), g.slot.records);
          const SourceRow from =
              RowOfToken(c, source, choices[int64_t{index} * c.shape().topk].token);
          if (from.row == nullptr) return FailCorrupt(c, source);
          c.team.FetchRow(waiting, from, g.row_bytes, g.scale_words);
        }
        ++waiting;
      },
      [&](bool last) EXPERTD_INLINED {
        if (waiting == 0 || (fetches() && waiting < most && !last)) return;
        if (fetches()) c.team.AwaitFetched();
        EXPERTD_ROLLED
        for (int place = 0; place < waiting; ++place) {
          const auto [source, index] = warp.waiting[place];
          const int entry = c.block.starts[source] + c.block.sources[source].first_entry + index;
          LoadEntry(c, source, index, entry);
          SourceRow from = RowOfToken(c, source, warp.token);
          if (from.row == nullptr || entry >= c.block.starts[source + 1]) {
            FailCorrupt(c, source);
          } else {
            if (fetches()) from = c.team.Fetched(place, from, g.row_bytes, g.scale_words);
            DeliverEntry(c, entry, part, from.row, from.scales, from.scale_word_stride, fetches());
          }
          c.team.SyncWarp();
        }
        waiting = 0;
      });
}

/// Marks the rows of the token layout from `used` on as belonging to no expert.
template <class Context>
EXPERTD_HD void PadOutIds(Context& c, int used) {
  if (c.op() != Op::kDispatch || !c.by_token() || c.command.buffers[kOutIds] == 0) return;
  const int64_t topk = c.shape().topk;
  const int threads = c.team.blocks() * c.team.threads();
  EXPERTD_ROLLED
  for (int64_t i = used * topk + c.team.block() * c.team.threads() + c.team.thread();
       i < c.geometry.rows * topk; i += threads) {
    StoreOutId(c, i, -1);
  }
}

}  // namespace expertd
