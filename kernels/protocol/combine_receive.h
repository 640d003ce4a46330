// The receive half of a combine: a token's owner sums what each rank has for it.
#pragma once

#include "kernels/protocol/combine_send.h"
#include "kernels/protocol/sum_order.h"

namespace expertd {

template <class Context>
EXPERTD_HD bool SoundCombineExtent(const Context& c, const CombineRound& round, int source,
                                   const Extent& e) {
  if (e.first_token != round.first_token || e.tokens != round.tokens) return false;
  const bool pushed = e.where == Where::kPushed;
  if (c.by_token() ? e.summed == 0 : !pushed) return false;
  if (pushed && e.rounds == 0 && e.entries != 0) return false;
  if (e.where == Where::kOwn) {
    return source == c.rank() && e.entries == EntriesFrom(c, source);
  }
  if (e.entries < 0 || (!pushed && e.entries == 0)) return e.entries == 0;
  const int64_t rows =
      pushed ? int64_t{e.tokens} * (e.summed != 0 ? 1 : c.geometry.unsummed_rows) : e.entries;
  return InWindow(c.view, e.rows, rows, e.row_stride, uint64_t{2} * c.shape().hidden) &&
         ((e.rows | e.row_stride) & 15) == 0;
}

/// Reads a token's ids into the warp's state. `rows` gets its entry at each id's rank.
template <class Context>
EXPERTD_HD void LoadToken(Context& c, int token) {
  WarpState& warp = c.warp();
  const int64_t first = int64_t{token} * c.shape().topk;
  const bool changed = IdsHaveChanged(c, first);
  ForEachId(c, [&](int k) {
    const Sent sent = InHandle<Sent>(c, c.geometry.handle.sent)[first + k];
    warp.weights[k] = WeightOf(c, first + k, changed);
    int rank = -1;
    if (InRange(sent.expert, c.shape().experts)) rank = c.geometry.experts.rank_of(sent.expert);
    if (EXPERTD_RARELY(rank < 0 ? sent.expert != -1
                                : !InRange(sent.entry, c.block.sources[rank].entries))) {
      if (rank < 0 || !c.lacks(rank)) FailCorrupt(c, c.rank());
      rank = -1;
    }
    warp.experts[k] = sent.expert;
    warp.ranks[k] = rank;
    warp.rows[k] = sent.entry;
  });
}

/// Adds up the weights of `ids`. The result IsLeftOut() only if every one of them is.
EXPERTD_HD float SumOfWeights(const WarpState& warp, uint32_t ids) {
  auto sum = BitCast<float>(kLeftOut);
  EXPERTD_ROLLED
  for (; ids != 0; ids &= ids - 1) sum += warp.weights[LowestBit(ids)];
  return sum;
}

/// The term that the id `k` stands for. `distinct` has the first id that names each expert.
template <class Context>
EXPERTD_HD Term MakeTerm(Context& c, int token, int k, uint32_t distinct, Part part) {
  const WarpState& warp = c.warp();
  const int rank = warp.ranks[k];
  const uint32_t same_rank = warp.same_rank[k];
  const Extent& extent = c.block.sources[rank];
  Term term{nullptr, 1.0F, Fold::kAdd, static_cast<int16_t>(rank)};
  const Where where = c.by_token() ? extent.where : Where::kPushed;
  int64_t row = where == Where::kPushed ? token - extent.first_token : warp.rows[k];
  if (extent.summed == 0) {
    const uint32_t earlier = BitsBelow(warp.first_alike[k]);
    row = row * c.geometry.unsummed_rows + PopCount(same_rank & distinct & earlier);
    term.weight = warp.weights[k];
    term.fold = same_rank >> k == 1 && !RoundsOnce(c) ? Fold::kClose : Fold::kOpen;
  } else if (c.by_token() && c.command.buffers[kWeights] != 0) {
    term.weight = SumOfWeights(warp, same_rank);
    term.fold = Fold::kClose;
  }
  const int64_t offset = row * extent.row_stride + 2 * part.first;
  term.row = where == Where::kOwn
                 ? c.buffer(kX) + int64_t{c.block.starts[rank]} * c.geometry.x_stride +
                       row * c.geometry.x_stride + 2 * part.first
                 : WindowOf(c, rank, extent) + extent.rows + offset;
  return term;
}

/// Fills `terms` with the loaded token's rows, in the order of the sum. Returns their number.
template <class Context>
EXPERTD_HD int ListTerms(Context& c, int token, Part part, Term* terms) {
  WarpState& warp = c.warp();
  const int topk = c.shape().topk;
  ForEachId(c, [&](int k) {
    warp.same_rank[k] = c.team.IdsLike(topk, warp.ranks, k);
    warp.first_alike[k] = static_cast<int8_t>(LowestBit(c.team.IdsLike(topk, warp.experts, k)));
  });
  const uint32_t distinct = c.team.IdsWhere(topk, [&](int k) { return warp.first_alike[k] == k; });
  const uint32_t used = c.team.IdsWhere(topk, [&](int k) {
    const int rank = warp.ranks[k];
    return rank >= 0 && (LowestBit(warp.same_rank[k]) == k || c.block.sources[rank].summed == 0);
  });
  ForEachId(c, [&](int k) {
    if ((used >> k & 1) == 0) return;
    const uint32_t ahead =
        IdsAhead(k, used, [&](int id) { return TermKey(c, id, warp.same_rank[id]); });
    terms[PopCount(ahead)] = MakeTerm(c, token, k, distinct, part);
  });
  return PopCount(used);
}

/// Adds up the `x_weights` that came back from the ranks of `terms` terms.
template <class Context>
EXPERTD_HD void SumWeights(Context& c, int token, int index, const Term* from, int terms) {
  float* to = c.template buffer<float>(kOutWeights) + int64_t{token} * c.shape().topk;
  ForEachId(c, [&](int k) {
    float sum = 0.0F;
    EXPERTD_ROLLED
    for (int i = 0; i < terms; ++i) {
      sum += SlotWeights(c, c.slot_from(from[i].origin), index)[k];
    }
    to[k] = sum;
  });
}

/// Gives each id of the loaded token the `x_weights` that its own rank has returned for it.
template <class Context>
EXPERTD_HD void PickWeights(Context& c, int token, int index) {
  float* to = c.template buffer<float>(kOutWeights) + int64_t{token} * c.shape().topk;
  ForEachId(c, [&](int k) {
    const int rank = c.warp().ranks[k];
    to[k] = rank < 0 ? 0.0F
            : c.by_token()
                ? SlotWeights(c, c.slot_from(rank), index)[k]
                : SlotRowWeights(c, c.slot_from(rank), c.block.sources[rank].tokens, index)[k];
  });
}

/// Puts the biases at `offset` into warp.terms, from `first` on. Returns the index behind them.
template <class Context>
EXPERTD_HD int ListBiases(Context& c, int64_t offset, int first) {
  for (int bias = kBias0; bias <= kBias1; ++bias) {
    if (c.command.buffers[bias] == 0) continue;
    std::byte* row = c.buffer(static_cast<Buffer>(bias)) + offset;
    if (c.team.lane_id() == 0)
      c.warp().terms[first] = {row, 1.0F, RoundsOnce(c) ? Fold::kOpen : Fold::kAdd};
    ++first;
  }
  return first;
}

/// Sets up the warp's Sum for a part of a token. list(terms) writes the token's rows into `terms`,
/// before or after the biases, and returns how many there are.
template <class Context, class List>
EXPERTD_HD void OpenTokenSum(Context& c, int token, Part part, List list) {
  WarpState& warp = c.warp();
  const int64_t offset = token * int64_t{2} * c.shape().hidden + 2 * part.first;
  const bool biases_last = SumOrderOf(c) == SumOrder::kBiasesLast;
  const int first = biases_last ? 0 : ListBiases(c, offset, 0);
  Term* listed = warp.terms + first;
  const int rows = list(listed);
  const bool plain = RoundsOnce(c) || c.team.IdsWhere(rows, [&](int i) {
    return listed[i].fold != Fold::kAdd;
  }) == 0;
  const int terms = biases_last ? ListBiases(c, offset, rows) : first + rows;
  if (c.team.lane_id() != 0) return;
  if (RoundsOnce(c) && terms != 0) warp.terms[terms - 1].fold = Fold::kClose;
  warp.sum = {c.buffer(kOut) + offset, terms, part.values, plain};
}

/// Opens the sums of `tokens` tokens of a round, and calls after(last) as ForEachPart() does.
template <class Context, class After>
EXPERTD_HD void OpenTokens(Context& c, const CombineRound& round, int first_token, int tokens,
                           After after) {
  ClearSum(c);
  ForEachPart(
      c, c.team.blocks(), tokens,
      [&](int turn, Part part) {
        const int token = first_token + turn;
        const int index = token - round.first_token;
        LoadToken(c, token);
        OpenTokenSum(c, token, part, [&](Term* terms) {
          const int rows = ListTerms(c, token, part, terms);
          if (!ByExpert(c) && c.command.buffers[kOutWeights] != 0 && part.first == 0) {
            SumsWeights(c) ? SumWeights(c, token, index, terms, rows)
                           : PickWeights(c, token, index);
          }
          return rows;
        });
      },
      after);
}

}  // namespace expertd
