// The send half of a dispatch: routing to every rank, and rows to wherever they are published.
#pragma once

#include "kernels/protocol/plan.h"
#include "kernels/protocol/publication.h"

namespace expertd {

/// The part of this rank's extent that is the same for every reader.
template <class Context>
EXPERTD_HD Extent DispatchExtent(const Context& c, int round) {
  const Geometry& g = c.geometry;
  const int tokens = c.command.tokens;
  Extent extent{c.where()};
  extent.batch_tokens = tokens;
  extent.rounds = 1;
  if (c.op() == Op::kCount) return extent;
  if (tokens > g.round_tokens) extent.rounds = CeilDiv(tokens, g.round_tokens);
  extent.first_token = round < extent.rounds ? round * g.round_tokens : tokens;
  extent.tokens = Min(g.round_tokens, tokens - extent.first_token);
  if (c.where() == Where::kZeroCopy) {
    const auto window = reinterpret_cast<uint64_t>(c.view.window(c.rank()));
    const uint64_t first = extent.first_token;
    extent.row_stride = g.x_stride;
    extent.scale_row_stride = g.x_scale_row_stride;
    extent.scale_word_stride = g.x_scale_word_stride;
    extent.rows = c.command.buffers[kX] - window + first * g.x_stride;
    extent.scales =
        c.command.buffers[kXScales] - window + first * g.x_scale_row_stride * sizeof(float);
  } else {
    extent.row_stride = static_cast<int32_t>(g.slot.row_stride);
    extent.scale_row_stride = g.scale_words;
    extent.scale_word_stride = 1;
    extent.rows = c.slot_offset(c.rank()) + g.slot.rows(extent.tokens);
    extent.scales = c.slot_offset(c.rank()) + g.slot.scales(extent.tokens);
  }
  return extent;
}

/// Writes one of `shares` shares of this round's entries into the reader's slot. The block with the
/// last share has counted them all, and also writes the header and, in round 0, the totals.
template <class Context>
EXPERTD_HD void PublishRouting(Context& c, int round, Extent extent, int reader, int share,
                               int shares) {
  Planner<false, Context> planner(c, reader);
  Choice* const entries = At<Choice>(c.slot_to(reader), c.geometry.slot.records);
  const float* weights = ByExpert(c) ? nullptr : c.command.template buffer<float>(kWeights);
  const int topk = c.shape().topk;
  const int first_expert = c.geometry.experts.first(reader);
  auto& sent = c.lane(c.rank()).sent;
  const bool last = share == shares - 1;
  const int each = shares == 1 ? extent.tokens : CeilDiv(extent.tokens, shares);
  const int begin = extent.first_token + Min(share * each, extent.tokens);
  const int end = extent.first_token + Min((share + 1) * each, extent.tokens);

  const uint32_t* saved = round == 0 ? nullptr : sent[(round - 1) % kDepth];
  extent.first_entry = saved ? static_cast<int>(saved[kMaxExperts + reader]) : 0;
  planner.Start(saved);
  // The three scans are the round's earlier shares, this share, and the later rounds.
  EXPERTD_ROLLED
  for (int scan = share == 0 ? 1 : 0; scan < 3; ++scan) {
    const int from = scan == 0 ? extent.first_token : scan == 1 ? begin : end;
    const int to = scan == 0 ? begin : scan == 1 ? end : extent.batch_tokens;
    planner.Scan(
        from, to, scan == 1, [&](int index) { return weights != nullptr ? weights[index] : 0.0F; },
        [&](const PlannedId& id) {
          entries[(id.place - extent.first_entry) * topk + id.k] = {
              id.token, id.expert < 0 ? -1 : id.expert - first_expert, id.position, id.weight};
        });
    if (scan != 1) continue;
    if (!last) return;
    extent.entries = planner.entries() - extent.first_entry;
    planner.Save(sent[round % kDepth]);
    if (round != 0 || end == extent.batch_tokens) break;
  }
  extent.batch_entries = planner.entries();
  if (round == 0) planner.WriteTotals();
  if (c.team.thread() == 0) WriteHeader(c, reader, extent, planner.fault());
}

/// Lists in warp.terms, once each, the places that get a token's row: `offset` in each window.
template <class Context>
EXPERTD_HD void ListDestinations(Context& c, int token, uint64_t offset) {
  WarpState& warp = c.warp();
  if (c.where() == Where::kOutbox) {
    if (c.team.lane_id() == 0) warp.terms[0].row = c.view.window(c.rank()) + offset;
    c.team.SyncWarp();
    return;
  }
  ForEachId(c, [&](int k) {
    const int64_t id = LoadId(c, token * c.shape().topk + k);
    const bool valid = InRange(id, c.shape().experts);
    warp.ranks[k] = valid ? c.geometry.experts.rank_of(static_cast<int>(id)) : -1;
  });
  ForEachId(c, [&](int k) {
    const bool first =
        LowestBit(c.team.IdsLike(c.shape().topk, warp.ranks, k)) == k && warp.ranks[k] >= 0;
    warp.terms[k].row = first ? c.view.window(warp.ranks[k]) + offset : nullptr;
  });
}

/// Copies the scales that came with a row to `distance` bytes behind each listed row.
template <class Context>
EXPERTD_HD void PublishScales(Context& c, int token, int destinations, int64_t distance) {
  const Geometry& g = c.geometry;
  const uint32_t* from =
      c.template buffer<uint32_t>(kXScales) + int64_t{token} * g.x_scale_row_stride;
  EXPERTD_ROLLED
  for (int word = c.team.lane_id(); word < g.scale_words; word += c.team.warp_size()) {
    const uint32_t scale = from[int64_t{word} * g.x_scale_word_stride];
    EXPERTD_ROLLED
    for (int i = 0; i < destinations; ++i) {
      std::byte* row = c.warp().terms[i].row;
      if (row != nullptr) reinterpret_cast<uint32_t*>(row + distance)[word] = scale;
    }
  }
}

/// Reads a part of a token's row once, casts it if asked to, and stores it at its `destinations`.
/// list(offset) puts those in warp.terms, `offset` bytes into each row. A row's scales begin
/// `to_scales` bytes after the row's start.
template <class Context, class List>
EXPERTD_HD void PublishRow(Context& c, int token, Part part, int destinations, int64_t to_scales,
                           List list) {
  const Geometry& g = c.geometry;
  const std::byte* from =
      c.buffer(kX) + int64_t{token} * g.x_stride + int64_t{part.first} * g.x_value_bytes;
  const int offset = BytesOfValues(c, part.first);
  const int first_word = CastsToFp4(c) ? part.first / kFp4WordValues : part.first / kScaleBlock;
  to_scales += first_word * int64_t{sizeof(float)} - offset;
  if (CastsToFp4(c)) {
    c.team.CastRowToFp4(c.warp(), destinations, from, part.values,
                        *c.template buffer<float>(kXScales), to_scales, [&] { list(offset); });
  } else if (g.x_value_bytes != g.value_bytes) {
    c.team.CastRow(c.warp(), destinations, from, part.values,
                   c.shape().format == Format::kCastFp8Pow2, to_scales, [&] { list(offset); });
  } else {
    c.team.CopyRow(c.warp(), destinations, from, part.values * g.value_bytes, [&] {
      list(offset);
      if (g.scale_words != 0 && part.first == 0) PublishScales(c, token, destinations, to_scales);
    });
  }
}

/// Writes each row to the outbox or to its readers' slots.
template <class Context>
EXPERTD_HD void PublishRows(Context& c, const Extent& extent, int blocks) {
  const SlotLayout& slot = c.geometry.slot;
  const int destinations = c.where() == Where::kOutbox ? 1 : c.shape().topk;
  ForEachPart(
      c, blocks, extent.tokens,
      [&](int index, Part part) {
        const int token = extent.first_token + index;
        const uint64_t row = extent.rows + index * slot.row_stride;
        const auto to_scales = static_cast<int64_t>(extent.scales + index * slot.scale_bytes - row);
        PublishRow(c, token, part, destinations, to_scales,
                   [&](int offset) { ListDestinations(c, token, row + offset); });
      },
      [](bool) {});
}

/// If `fault` is set, this rank publishes only headers that report it.
template <class Context>
EXPERTD_HD void SendDispatch(Context& c, int round, const Fault& fault) {
  constexpr int kFewestTokensOfShare = 256;
  const Extent extent = DispatchExtent(c, round);
  const int blocks = c.team.blocks();
  const bool zero_copy = extent.where == Where::kZeroCopy;
  if (round != 0) c.team.DrainRows();  // The planner's scratch may overlap rows that are in flight.

  // With zero-copy there are no rows to write, so several blocks share each reader's plan.
  const int shares =
      zero_copy ? Max(Min(blocks / c.ranks(), extent.tokens / kFewestTokensOfShare), 1) : 1;
  bool planned = false;
  ForEachOwnPeer(c, c.ranks() * shares, [&](int task) {
    if (!fault) {
      const int share = task < c.ranks() ? 0 : task / c.ranks();
      PublishRouting(c, round, extent, task - share * c.ranks(), share, shares);
      planned = true;
    } else if (c.team.thread() == 0 && task < c.ranks()) {
      WriteHeader(c, task, extent, fault);
    }
  });
  // In a grid with blocks to spare, the planning blocks write no rows.
  const int writers = blocks >= 4 * c.ranks() ? blocks - c.ranks() : blocks;
  if (!zero_copy && !fault && c.team.block() < writers) {
    if (EXPERTD_RARELY(planned)) {
      c.team.FenceRows();
      c.team.Sync();
    }
    PublishRows(c, extent, writers);
  }
  RaiseFlags(c);
}

}  // namespace expertd
