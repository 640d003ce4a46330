// The routing plan for a node: which of the source's tokens go there, and which place each takes in
// the node batch, at each of its ranks and among the rows of each of its experts.
#pragma once

#include "kernels/protocol/combine_send.h"
#include "kernels/protocol/tile.h"
#include "kernels/relay/post.h"

namespace expertd {

/// Plans for one node, with a whole block. The counts are by expert, then by rank, then the node's.
template <class Context>
class NodePlanner {
 public:
  EXPERTD_HD NodePlanner(Context& c, int node)
      : c_(c),
        scratch_(c.team.plan_scratch()),
        first_rank_(c.first_rank(node)),
        ranks_(c.first_rank(node + 1) - first_rank_),
        first_expert_(c.geometry.experts.first(first_rank_)),
        experts_(c.geometry.experts.first(first_rank_ + ranks_) - first_expert_),
        unplaced_(c.by_token() || c.op() == Op::kCombine ? experts_ : 0),
        columns_(experts_ + ranks_ + 1 - unplaced_),
        node_batch_(c.slot_to(c.relay_on(node))) {}

  /// Plans the round that `extent` describes, and writes the control messages of the node's ranks.
  /// With `totals` it goes on to count the rest of the batch.
  EXPERTD_HD void Plan(Extent extent, Chunks chunks, bool first_round, bool totals) {
    auto& sent = c_.lane(c_.rank()).sent;
    first_token_ = extent.first_token;
    c_.team.Sync();
    ForEachCount([&](int own, int global) {
      scratch_.running[own] = first_round ? 0 : sent[(c_.state.step + 1) % kDepth][global];
    });
    if (c_.team.thread() == 0) scratch_.running[experts_ + ranks_] = scratch_.first_bad = 0;
    c_.team.Sync();
    // The rest of the batch comes last, as if it were one more chunk.
    EXPERTD_ROLLED
    for (int chunk = 0, count = chunks.count(); chunk <= count; ++chunk) {
      const bool rest = chunk == count;
      const int first = first_token_ + chunks.first(chunk);
      if (rest) {
        ForEachCount([&](int own, int global) {
          sent[c_.state.step % kDepth][global] = scratch_.running[own];
        });
        if (!totals) break;
      }
      Scan(first, rest ? extent.batch_tokens - first : chunks.size(chunk), !rest);
      ForEachOnLastThreads(c_.team, rest ? 0 : ranks_ * kMaxChunks, [&](int i) {
        if (i % kMaxChunks < chunk) return;
        const int reader = first_rank_ + i / kMaxChunks;
        const auto end = static_cast<int32_t>(scratch_.running[experts_ + ranks_]);
        c_.control_message_to(reader).chunks.ends[i % kMaxChunks] = end;
        c_.announced(reader).ends[i % kMaxChunks] = end;
      });
    }
    if (totals) WriteTotals();
    ForEach(c_.team, ranks_, [&](int rank) {
      if (totals) extent.batch_entries = static_cast<int32_t>(scratch_.running[experts_ + rank]);
      if (c_.op() == Op::kCombine) extent.batch_entries = EntriesFrom(c_, first_rank_ + rank);
      WriteHeader(c_, first_rank_ + rank, extent, BadIdFault(c_, scratch_.first_bad));
    });
  }

 private:
  template <class Visitor>
  EXPERTD_HD void ForEachCount(Visitor visit) {
    ForEach(c_.team, experts_ + ranks_, [&](int own) {
      visit(own, own < experts_ ? first_expert_ + own : kMaxExperts + first_rank_ + own - experts_);
    });
  }

  EXPERTD_HD void WriteTotals() {
    ForEach(c_.team, experts_, [&](int own) {
      const int rank = c_.geometry.experts.rank_of(first_expert_ + own);
      const int local = first_expert_ + own - c_.geometry.experts.first(rank);
      At<uint32_t>(c_.slot_to(rank), kHeaderBytes)[local] = scratch_.running[own];
    });
  }

  EXPERTD_HD void Scan(int begin, int count, bool emits) {
    const TokenBitmap bitmap{scratch_, columns_};
    const int tile = bitmap.tile_tokens(c_.geometry.by_topk);
    EXPERTD_ROLLED
    for (int first = begin; first < begin + count; first += tile) {
      const int tokens = Min(tile, begin + count - first);
      bitmap.Clear(c_.team, tokens);
      ForEachIdOfTile(c_, scratch_, first, tokens, [&](uint32_t token, int id) {
        if (!InRange(id - first_expert_, experts_)) return;
        bitmap.Set(token, columns_ - 1);
        bitmap.Set(token, RankColumn(id));
        if (unplaced_ == 0) bitmap.Set(token, id - first_expert_);
        if (unplaced_ != 0) BlockAdd(scratch_.running[id - first_expert_], 1);
      });
      bitmap.Accumulate(c_, tokens, scratch_.running + unplaced_);
      if (emits) Emit(bitmap, first, tokens);
      c_.team.Sync();
    }
  }

  EXPERTD_HD int RankColumn(int id) const {
    return experts_ - unplaced_ + c_.geometry.experts.rank_of(id) - first_rank_;
  }

  EXPERTD_HD void Emit(const TokenBitmap& bitmap, int first, int tokens) {
    const int topk = c_.shape().topk;
    const bool combine = c_.op() == Op::kCombine;
    const float* weights = c_.command.template buffer<float>(kWeights);
    Sent* sent = InHandle<Sent>(c_, c_.geometry.handle.sent) + first * topk;
    int32_t* places = c_.places() + (first - first_token_) * topk;
    const bool fills_handle = !c_.reuses_handle();
    ForEachLoaded(
        c_, tokens * topk,
        [&](int i) {
          if (combine) return WeightOf(c_, first * topk + i);
          return weights != nullptr ? weights[first * topk + i] : 0.0F;
        },
        [&](uint32_t i, float weight) {
          const uint32_t token = c_.geometry.by_topk.Into(i);
          const int id = scratch_.experts[i];
          if (id < 0 && fills_handle && InRange(c_.rank() - first_rank_, ranks_))
            sent[i] = {-1, -1};
          if (!bitmap.Has(token, columns_ - 1)) return;
          const int place = bitmap.Position(token, columns_ - 1);
          Visit visit{-1, 0, 0, weight};
          if (InRange(id - first_expert_, experts_)) {
            visit = {id, bitmap.Position(token, RankColumn(id)),
                     unplaced_ == 0 ? bitmap.Position(token, id - first_expert_) : 0, weight};
            if (fills_handle) sent[i] = {id, visit.entry};
            places[i] = place;
          }
          std::byte* entry = node_batch_ + c_.entry_offset(place);
          const uint32_t k = i - token * topk;
          c_.visits_of(entry)[k] = visit;
          if (k == 0) *c_.tag_of(entry) = {first + static_cast<int>(token), weights != nullptr};
        });
  }

  Context& c_;
  PlanScratch& scratch_;
  const int first_rank_;
  const int ranks_;
  const int first_expert_;
  const int experts_;
  /// How many leading counts have no column in the bitmap, because they need no positions.
  const int unplaced_;
  const int columns_;
  std::byte* const node_batch_;
  int first_token_ = 0;
};

/// Shares the nodes out among the blocks.
template <class Context>
EXPERTD_HD void PlanNodes(Context& c, const Extent& extent, Chunks chunks, bool first_round,
                          bool totals) {
  c.team.DrainRows();  // The planner's scratch may overlap rows that are in flight.
  ForEachOwnPeer(c, c.nodes(),
                 [&](int node) { NodePlanner(c, node).Plan(extent, chunks, first_round, totals); });
}

}  // namespace expertd
