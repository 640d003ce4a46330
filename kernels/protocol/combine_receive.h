// The receive half of a combine: a token's owner sums what each rank has for it.
#pragma once

#include "kernels/protocol/combine_send.h"

namespace expertd {

template <class Team>
EXPERTD_HD bool SoundCombineExtent(const Context<Team>& c, const CombineRound& round, int source,
                                   const Extent& e) {
  if (e.first_token != round.first_token || e.tokens != round.tokens) return false;
  const bool pushed = e.where == Where::kPushed;
  if (c.by_token() ? e.summed == 0 : !pushed) return false;
  if (pushed && e.rounds == 0 && e.entries != 0) return false;
  if (e.where == Where::kOwn) {
    return source == c.rank() && e.entries == c.block.starts[source + 1] - c.block.starts[source];
  }
  if (e.entries < 0 || (!pushed && e.entries == 0)) return e.entries == 0;
  const int64_t rows =
      pushed ? int64_t{e.tokens} * (e.summed != 0 ? 1 : c.geometry.unsummed_rows) : e.entries;
  return InWindow(c.view, e.rows, rows, e.row_stride, uint64_t{2} * c.shape().hidden) &&
         ((e.rows | e.row_stride) & 15) == 0;
}

/// Reads a token's ids into the warp's state. `rows` gets its entry at each id's rank.
template <class Team>
EXPERTD_HD void LoadToken(Context<Team>& c, int token) {
  WarpState& warp = c.warp();
  const int64_t first = int64_t{token} * c.shape().topk;
  const float* weights = c.command.template buffer<float>(kWeights);
  ForEachId(c, [&](int k) {
    const Sent sent = InHandle<Sent>(c, c.geometry.handle.sent)[first + k];
    warp.weights[k] = weights != nullptr ? weights[first + k] : 1.0F;
    int rank = -1;
    if (InRange(sent.expert, c.shape().experts)) rank = c.geometry.experts.rank_of(sent.expert);
    if (rank < 0 ? sent.expert != -1 : !InRange(sent.entry, c.block.sources[rank].entries)) {
      FailCorrupt(c, c.rank());
      rank = -1;
    }
    warp.experts[k] = sent.expert;
    warp.ranks[k] = rank;
    warp.rows[k] = sent.entry;
  });
}

/// Orders a token's terms: by the first id that names the rank, then by id. The lowest bit says
/// whether this is the first id to name its expert.
constexpr int32_t kNoTerm = 1 << 20;
EXPERTD_HD int32_t TermKey(int first_of_rank, int k, bool first_of_expert) {
  return (first_of_rank * kMaxTopk + k) * 2 + (first_of_expert ? 1 : 0);
}

/// The term that the id `k` stands for. `same_rank` has the ids that name its rank.
template <class Team>
EXPERTD_HD Term MakeTerm(Context<Team>& c, int token, int k, uint32_t same_rank, Part part) {
  const WarpState& warp = c.warp();
  const int rank = warp.ranks[k];
  const Extent& extent = c.block.sources[rank];
  Term term{nullptr, 1.0F, Fold::kAdd, static_cast<int16_t>(rank)};
  int64_t row = extent.where == Where::kPushed ? token - extent.first_token : warp.rows[k];
  if (extent.summed == 0) {
    const uint32_t distinct = IdsWhere(c, [&](int j) { return (warp.keys[j] & 1) != 0; });
    const uint32_t earlier = BitsBelow(LowestBit(IdsLike(c, warp.experts, k)));
    row = row * c.geometry.unsummed_rows + PopCount(same_rank & distinct & earlier);
    term.weight = warp.weights[k];
    term.fold = same_rank >> k == 1 ? Fold::kClose : Fold::kOpen;
  } else if (c.by_token() && c.command.buffers[kWeights] != 0) {
    term.weight = 0.0F;
    for (uint32_t ids = same_rank; ids != 0; ids &= ids - 1) {
      term.weight += warp.weights[LowestBit(ids)];
    }
    term.fold = Fold::kClose;
  }
  const int64_t offset = row * extent.row_stride + 2 * part.first;
  term.row = extent.where == Where::kOwn
                 ? c.command.buffer(kX) + int64_t{c.block.starts[rank]} * c.geometry.x_stride +
                       row * c.geometry.x_stride + 2 * part.first
                 : WindowOf(c, rank, extent) + extent.rows + offset;
  return term;
}

/// Fills warp.terms with the rows of the loaded token, and returns how many there are.
template <class Team>
EXPERTD_HD int ListTerms(Context<Team>& c, int token, Part part) {
  WarpState& warp = c.warp();
  ForEachId(c, [&](int k) {
    const int rank = warp.ranks[k];
    const int first = LowestBit(IdsLike(c, warp.ranks, k));
    if (rank < 0 || c.block.sources[rank].summed != 0) {
      warp.keys[k] = rank >= 0 && first == k ? TermKey(first, k, true) : kNoTerm;
    } else {
      warp.keys[k] = TermKey(first, k, LowestBit(IdsLike(c, warp.experts, k)) == k);
    }
  });
  ForEachId(c, [&](int k) {
    const int32_t key = warp.keys[k];
    if (key == kNoTerm) return;
    const int place = PopCount(IdsWhere(c, [&](int j) { return warp.keys[j] < key; }));
    warp.terms[place] = MakeTerm(c, token, k, IdsLike(c, warp.ranks, k), part);
  });
  return PopCount(IdsWhere(c, [&](int k) { return warp.keys[k] != kNoTerm; }));
}

/// Adds up the `x_weights` that came back from the ranks of the first `terms` terms.
template <class Team>
EXPERTD_HD void SumWeights(Context<Team>& c, int token, int index, int terms) {
  float* to = c.command.template buffer<float>(kOutWeights) + int64_t{token} * c.shape().topk;
  ForEachId(c, [&](int k) {
    float sum = 0.0F;
    for (int i = 0; i < terms; ++i) {
      sum += SlotWeights(c, c.slot_from(c.warp().terms[i].rank), index)[k];
    }
    to[k] = sum;
  });
}

template <class Team>
EXPERTD_HD void SumTokens(Context<Team>& c, int first_token, int tokens) {
  const int64_t row_bytes = int64_t{2} * c.shape().hidden;
  ForEachPart(c, c.team.blocks(), tokens, 1, [&](int index, Part part) {
    WarpState& warp = c.warp();
    const int token = first_token + index;
    const int64_t offset = token * row_bytes + 2 * part.first;
    LoadToken(c, token);
    int terms = ListTerms(c, token, part);
    if (c.command.buffers[kOutWeights] != 0 && part.first == 0) SumWeights(c, token, index, terms);
    for (int bias = kBias0; bias <= kBias1; ++bias) {
      if (c.command.buffers[bias] == 0) continue;
      std::byte* row = c.command.buffer(static_cast<Buffer>(bias)) + offset;
      if (c.team.lane() == 0) warp.terms[terms] = {row, 1.0F, Fold::kAdd};
      ++terms;
    }
    c.team.SyncWarp();
    c.team.SumRows(warp, terms, part.values, c.command.buffer(kOut) + offset);
  });
}

}  // namespace expertd
