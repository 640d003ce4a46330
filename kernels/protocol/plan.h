// The routing plan. A source works out, for each destination, which of its tokens go there and
// which place each takes among its rows for each expert. The destination then needs only a sum over
// sources to know where every row belongs, and no block ever waits for a scan of the whole grid.
#pragma once

#include "kernels/protocol/tile.h"

namespace expertd {

/// What the plan says of one id of a token that goes to the destination.
struct PlannedId {
  int token;
  int k;
  /// Global, or -1 if the id names none of the destination's. Then `entry` and `position` are 0.
  int expert;
  /// The token's number among those that go to the destination, and to the expert's rank.
  int place;
  int entry;
  /// As in Choice.
  int position;
  float weight;
};

/// Plans the tokens for one destination, which is a node or a single rank. A whole block uses it
/// together. It counts by expert, then by rank, and last for a node as a whole.
template <bool kToNode, class Context>
class Planner {
 public:
  EXPERTD_HD Planner(Context& c, int first_rank, int ranks = 1)
      : c_(c),
        scratch_(c.team.plan_scratch()),
        first_rank_(first_rank),
        ranks_(kToNode ? ranks : 1),
        first_expert_(c.geometry.experts.first(first_rank)),
        experts_(kToNode ? c.geometry.experts.first(first_rank + ranks) - first_expert_
                         : c.geometry.experts.count(first_rank)),
        places_rows_(!c.by_token() && !(kToNode && c.op() == Op::kCombine)) {}

  /// Starts from counts that Save() left, or from nothing if `saved` is null. A node's own count
  /// always starts from 0.
  EXPERTD_HD void Start(const uint32_t* saved) {
    c_.team.Sync();
    ForEachCount([&](int own, int global) { scratch_.running[own] = saved ? saved[global] : 0; });
    if (c_.team.thread() != 0) return;
    scratch_.first_bad = 0;
    if (kToNode) scratch_.running[last_count()] = 0;
  }

  EXPERTD_HD void Save(uint32_t* saved) {
    ForEachCount([&](int own, int global) { saved[global] = scratch_.running[own]; });
  }

  /// Counts the tokens from `begin` to `end`. If it `emits`, it also writes their routing into the
  /// handle, and calls write(PlannedId), with the weight(index) of the id. It ends in a barrier.
  template <class Weight, class Write>
  EXPERTD_HD void Scan(int begin, int end, bool emits, Weight weight, Write write) {
    const int tile = bitmap().tile_tokens(c_.geometry.by_topk);
    EXPERTD_ROLLED
    for (int first = begin; first < end; first += tile) {
      const int tokens = Min(tile, end - first);
      Mark(first, tokens);
      bitmap().Accumulate(c_, tokens, scratch_.running + first_column());
      if (emits) Emit(first, tokens, weight, write);
      c_.team.Sync();
    }
    if (begin >= end) c_.team.Sync();
  }

  // The results of all scans since Start().

  /// The tokens that go to the destination, and to its rank number `index`.
  EXPERTD_HD int places() const { return static_cast<int>(scratch_.running[last_count()]); }
  EXPERTD_HD int entries(int index = 0) const {
    return static_cast<int>(scratch_.running[experts_ + index]);
  }

  /// Writes each expert's total behind the header in its rank's slot.
  EXPERTD_HD void WriteTotals() {
    ForEach(c_.team, experts_, [&](int own) {
      const int rank = RankOf(first_expert_ + own);
      const int local = first_expert_ + own - c_.geometry.experts.first(rank);
      At<uint32_t>(c_.slot_to(rank), kHeaderBytes)[local] = scratch_.running[own];
    });
  }

  EXPERTD_HD Fault fault() const { return BadIdFault(c_, scratch_.first_bad); }

 private:
  EXPERTD_HD int RankOf(int id) const {
    return kToNode ? c_.geometry.experts.rank_of(id) : first_rank_;
  }

  template <class Visit>
  EXPERTD_HD void ForEachCount(Visit visit) {
    ForEach(c_.team, experts_ + ranks_, [&](int own) {
      visit(own, own < experts_ ? first_expert_ + own : kMaxExperts + first_rank_ + own - experts_);
    });
  }

  // Each count has a column in the bitmap, but for those of experts whose rows need no positions.
  EXPERTD_HD int last_count() const { return experts_ + (kToNode ? ranks_ : 0); }
  EXPERTD_HD int first_column() const { return places_rows_ ? 0 : experts_; }
  EXPERTD_HD int last_column() const { return last_count() - first_column(); }
  EXPERTD_HD int RankColumn(int id) const {
    return experts_ + RankOf(id) - first_rank_ - first_column();
  }
  EXPERTD_HD TokenBitmap bitmap() const { return {scratch_, last_column() + 1}; }

  EXPERTD_HD void Mark(int first, int tokens) {
    bitmap().Clear(c_.team, tokens);
    ForEachIdOfTile(c_, scratch_, first, tokens, [&](uint32_t token, int id) {
      if (!InRange(id - first_expert_, experts_)) return;
      bitmap().Set(token, last_column());
      if (kToNode) bitmap().Set(token, RankColumn(id));
      if (places_rows_) {
        bitmap().Set(token, id - first_expert_);
      } else {
        BlockAdd(scratch_.running[id - first_expert_], 1);
      }
    });
  }

  template <class Weight, class Write>
  EXPERTD_HD void Emit(int first, int tokens, Weight weight_of, Write write) {
    const int topk = c_.shape().topk;
    const Divisor by_topk = c_.geometry.by_topk;
    Sent* sent = InHandle<Sent>(c_, c_.geometry.handle.sent) + first * topk;
    const bool fills_handle = !c_.reuses_handle();
    const bool has_own_rank = InRange32(c_.rank() - first_rank_, ranks_);
    ForEachLoaded(
        c_, tokens * topk, [&](int i) { return weight_of(first * topk + i); },
        [&](uint32_t i, float weight) {
          const uint32_t token = by_topk.Into(i);
          const int id = scratch_.experts[i];
          if (id < 0 && fills_handle && has_own_rank) sent[i] = {-1, -1};
          if (!bitmap().Has(token, last_column())) return;
          PlannedId planned{first + static_cast<int>(token),
                            static_cast<int>(i - token * topk),
                            -1,
                            bitmap().Position(token, last_column()),
                            0,
                            0,
                            weight};
          if (InRange(id - first_expert_, experts_)) {
            planned.expert = id;
            planned.entry = kToNode ? bitmap().Position(token, RankColumn(id)) : planned.place;
            planned.position = places_rows_ ? bitmap().Position(token, id - first_expert_) : 0;
            if (fills_handle) sent[i] = {id, planned.entry};
          }
          write(planned);
        });
  }

  Context& c_;
  PlanScratch& scratch_;
  const int first_rank_;
  const int ranks_;
  const int first_expert_;
  const int experts_;
  const bool places_rows_;
};

}  // namespace expertd
