// The end of a relayed combine: a token's owner sums what has come back for it.
#pragma once

#include "kernels/protocol/combine_receive.h"
#include "kernels/relay/arrival.h"

namespace expertd {

/// One round covers the same range of every owner's tokens.
struct ReturnRound {
  int first_token;
  int tokens;
  /// Whether it is the only round.
  bool whole;
  /// Whether every rank sends its rows straight to their owners, as they are. A token then has
  /// `unsummed_rows` places in each slot. Otherwise each entry of the owner's node batch has one.
  bool direct;
  /// Whether `x_weights` travel behind each row.
  bool carries;
};

template <class Context>
EXPERTD_HD uint64_t ReturnOffset(const Context& c, const ReturnRound& round, int64_t place) {
  return c.geometry.slot.rows(round.tokens) + place * c.geometry.slot.row_stride;
}

template <class Context>
EXPERTD_HD float* CarriedWeights(const Context& c, std::byte* row) {
  return At<float>(row, AlignUp(uint64_t{2} * c.shape().hidden, kRowAlignment));
}

/// Merges the `x_weights` that travel behind rows. If SumsWeights(), adds up the weights of `count`
/// terms, grouped by node as the rows are. Otherwise the id k takes its weight from row_of(k), or
/// 0.
template <class Context, class RowOf>
EXPERTD_HD void MergeCarriedWeights(Context& c, const Term* terms, int count, RowOf row_of,
                                    float* to) {
  ForEachId(c, [&](int k) {
    float total = 0.0F;
    float node = 0.0F;
    if (!SumsWeights(c)) {
      if (std::byte* row = row_of(k)) total = CarriedWeights(c, row)[k];
    }
    EXPERTD_ROLLED
    for (int i = 0; i < count && SumsWeights(c); ++i) {
      node += CarriedWeights(c, terms[i].row)[k];
      if (terms[i].fold == Fold::kCloseInNode) continue;
      total += node;
      node = 0.0F;
    }
    to[k] = total;
  });
}

/// Reads a token's ids and weights into the warp's state, and its nodes and senders into `order`.
template <class Context>
EXPERTD_HD void LoadReturns(Context& c, const ReturnRound& round, int token, TermOrder& order) {
  WarpState& warp = c.warp();
  const int64_t first = int64_t{token} * c.shape().topk;
  const bool changed = IdsHaveChanged(c, first);
  ForEachId(c, [&](int k) {
    const int expert = InHandle<Sent>(c, c.geometry.handle.sent)[first + k].expert;
    int rank = InRange(expert, c.shape().experts) ? c.geometry.experts.rank_of(expert) : -1;
    if (rank < 0 && expert != -1) FailCorrupt(c, c.rank());
    if (rank >= 0 && c.block.sources[rank].batch_entries == 0) {
      // The expert's rank is missing now, or it dispatched without this rank.
      int32_t* missing = c.template buffer<int32_t>(kMissing);
      if (!c.masks()) FailCorrupt(c, c.rank());
      if (missing != nullptr) StoreAlike(missing[rank], 1);
      rank = -1;
    }
    const bool relayed = rank >= 0 && !round.direct && !c.view.is_local(rank);
    order.nodes[k] = rank < 0 ? -1 : c.node_of(rank);
    order.senders[k] = relayed ? c.relay_on(order.nodes[k]) : rank;
    warp.experts[k] = expert;
    warp.weights[k] = WeightOf(c, first + k, changed);
  });
}

/// The first row that `sender` has returned for the token whose id `k` names it or its node.
template <class Context>
EXPERTD_HD std::byte* ReturnedRow(const Context& c, const ReturnRound& round, int token, int k,
                                  int sender) {
  const int64_t index = token - round.first_token;
  const int64_t place =
      round.direct ? index * c.geometry.unsummed_rows
                   : Min<uint32_t>(c.places()[index * c.shape().topk + k], round.tokens - 1);
  return c.slot_from(sender) + ReturnOffset(c, round, place);
}

/// The Fold of a row that no relay has summed. Parts from ranks of one node are added and rounded
/// as their relay would, so that the result is bit-identical for every path and every owner.
template <class Context>
EXPERTD_HD Fold FoldOf(const Context& c, bool ends_rank, bool shares_node, bool ends_node) {
  if (RoundsOnce(c) || !ends_rank) return Fold::kOpen;
  if (!shares_node) return Fold::kClose;
  return ends_node ? Fold::kCloseNode : Fold::kCloseInNode;
}

/// Fills `terms` with a token's rows: by node, then by rank, and then in the order of the ids.
/// Returns how many there are.
template <class Context>
EXPERTD_HD int ListReturns(Context& c, const ReturnRound& round, int token, Part part,
                           TermOrder& order, Term* terms) {
  WarpState& warp = c.warp();
  const int topk = c.shape().topk;
  ForEachId(c, [&](int k) {
    warp.same_rank[k] = c.team.IdsLike(topk, order.senders, k);
    warp.first_alike[k] = static_cast<int8_t>(LowestBit(c.team.IdsLike(topk, warp.experts, k)));
    order.same_node[k] = c.team.IdsLike(topk, order.nodes, k);
  });
  const bool row_each = round.direct && !c.by_token();
  const uint32_t distinct = c.team.IdsWhere(topk, [&](int k) { return warp.first_alike[k] == k; });
  const uint32_t used = c.team.IdsWhere(topk, [&](int k) {
    return order.senders[k] >= 0 && (row_each || LowestBit(warp.same_rank[k]) == k);
  });
  ForEachId(c, [&](int k) {
    if ((used >> k & 1) == 0) return;
    const uint32_t ahead = IdsAhead(
        k, used, [&](int id) { return TermKey(c, id, warp.same_rank[id], order.same_node[id]); });
    const uint32_t of_node = used & order.same_node[k];
    const bool ends_node = (of_node & ~ahead) == uint32_t{1} << k;
    const bool shares_node = (of_node & ~warp.same_rank[k]) != 0;
    Term term{ReturnedRow(c, round, token, k, order.senders[k]) + 2 * part.first, 1.0F, Fold::kAdd};
    if (row_each) {
      const int earlier = PopCount(warp.same_rank[k] & distinct & BitsBelow(warp.first_alike[k]));
      term.row += earlier * c.geometry.slot.row_stride;
      term.weight = warp.weights[k];
    } else if (round.direct && c.command.buffers[kWeights] != 0) {
      term.weight = SumOfWeights(warp, warp.same_rank[k]);
    }
    if (round.direct || shares_node)
      term.fold = FoldOf(c, (used & warp.same_rank[k]) >> k == 1, shares_node, ends_node);
    terms[PopCount(ahead)] = term;
  });
  return PopCount(used);
}

/// Sums `tokens` of this rank's, from the round's `first_index` on.
template <class Context>
EXPERTD_HD void SumReturns(Context& c, const ReturnRound& round, int first_index, int tokens) {
  TermOrder& order = c.block.orders[c.team.warp()];
  c.team.Sync();
  ClearSum(c);
  ForEachPart(
      c, c.team.blocks(), tokens,
      [&](int index, Part part) {
        const int token = round.first_token + first_index + index;
        const auto row_of = [&](int k) {
          return order.senders[k] < 0 ? nullptr : ReturnedRow(c, round, token, k, order.senders[k]);
        };
        LoadReturns(c, round, token, order);
        OpenTokenSum(c, token, part, [&](Term* terms) {
          const int count = ListReturns(c, round, token, part, order, terms);
          if (float* to = c.template buffer<float>(kOutWeights); to && part.first == 0) {
            MergeCarriedWeights(c, terms, count, row_of, to + int64_t{token} * c.shape().topk);
          }
          return count;
        });
      },
      [&](bool last) { WorkOffSums(c, last); });
}

}  // namespace expertd
