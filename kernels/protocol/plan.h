// The routing plan. A source works out, for each destination, which of its tokens go there and
// which place each takes among its rows for each expert. The destination then needs only a sum over
// sources to know where every row belongs, and no block ever waits for a scan of the whole grid.
#pragma once

#include "kernels/protocol/tile.h"

namespace expertd {

/// Plans the tokens for one destination. A whole block uses it together.
template <class Context>
class Planner {
 public:
  EXPERTD_HD Planner(Context& c, int destination)
      : c_(c),
        scratch_(c.team.plan_scratch()),
        destination_(destination),
        first_expert_(c.geometry.experts.first(destination)),
        experts_(c.geometry.experts.count(destination)),
        columns_(c.by_token() ? 1 : experts_ + 1) {}

  /// Starts from counts that Save() left, or from nothing if `saved` is null. Returns entries().
  EXPERTD_HD int Start(const uint32_t* saved) {
    c_.team.Sync();
    ForEachCount([&](int own, int global) { scratch_.running[own] = saved ? saved[global] : 0; });
    if (c_.team.thread() == 0) scratch_.first_bad = 0;
    return saved ? static_cast<int>(saved[kMaxExperts + destination_]) : 0;
  }

  EXPERTD_HD void Save(uint32_t* saved) {
    ForEachCount([&](int own, int global) { saved[global] = scratch_.running[own]; });
  }

  /// Counts the tokens from `begin` to `end`. Unless `entries` is null, it also writes their
  /// entries there, with entry `first_entry` at index 0, and their routing into the handle.
  EXPERTD_HD void Scan(int begin, int end, Choice* entries, int first_entry) {
    const int tile = bitmap().tile_tokens(c_.geometry.by_topk);
    EXPERTD_ROLLED
    for (int first = begin; first < end; first += tile) {
      const int tokens = Min(tile, end - first);
      Mark(first, tokens);
      bitmap().Accumulate(c_, tokens, scratch_.running + (c_.by_token() ? experts_ : 0));
      if (entries != nullptr) Emit(first, tokens, entries, first_entry);
      c_.team.Sync();
    }
    if (begin >= end) c_.team.Sync();
  }

  // The results of all scans since Start().

  EXPERTD_HD int entries() const { return static_cast<int>(scratch_.running[experts_]); }

  EXPERTD_HD void WriteTotals(uint32_t* totals) {
    ForEach(c_.team, experts_, [&](int expert) { totals[expert] = scratch_.running[expert]; });
  }

  EXPERTD_HD Fault fault() const { return BadIdFault(c_, scratch_.first_bad); }

 private:
  template <class Visit>
  EXPERTD_HD void ForEachCount(Visit visit) {
    ForEach(c_.team, experts_ + 1, [&](int own) {
      visit(own, own < experts_ ? first_expert_ + own : kMaxExperts + destination_);
    });
  }

  /// The bitmap has a column for each expert that needs positions, and a last column for the rank.
  EXPERTD_HD TokenBitmap bitmap() const { return {scratch_, columns_}; }

  EXPERTD_HD void Mark(int first, int tokens) {
    bitmap().Clear(c_.team, tokens);
    ForEachIdOfTile(c_, scratch_, first, tokens, [&](uint32_t token, int id) {
      if (!InRange(id - first_expert_, experts_)) return;
      bitmap().Set(token, columns_ - 1);
      if (c_.by_token()) {
        BlockAdd(scratch_.running[id - first_expert_], 1);
      } else {
        bitmap().Set(token, id - first_expert_);
      }
    });
  }

  EXPERTD_HD void Emit(int first, int tokens, Choice* entries, int first_entry) {
    const int topk = c_.shape().topk;
    const float* weights = c_.command.template buffer<float>(kWeights);
    Sent* sent = InHandle<Sent>(c_, c_.geometry.handle.sent) + first * topk;
    const bool fills_handle = !c_.reuses_handle();
    ForEachLoaded(
        c_, tokens * topk,
        [&](int i) {
          return !ByExpert(c_) && weights != nullptr ? weights[first * topk + i] : 0.0F;
        },
        [&](uint32_t i, float weight) {
          const uint32_t token = c_.geometry.by_topk.Into(i);
          const int id = scratch_.experts[i];
          if (id < 0 && fills_handle && destination_ == c_.rank()) sent[i] = {-1, -1};
          if (!bitmap().Has(token, columns_ - 1)) return;
          const int entry = bitmap().Position(token, columns_ - 1);
          Choice choice{first + static_cast<int>(token), -1, 0, weight};
          if (InRange(id - first_expert_, experts_)) {
            choice.expert = id - first_expert_;
            choice.position = c_.by_token() ? 0 : bitmap().Position(token, choice.expert);
            if (fills_handle) sent[i] = {id, entry};
          }
          entries[(entry - first_entry) * topk + (i - token * topk)] = choice;
        });
  }

  Context& c_;
  PlanScratch& scratch_;
  const int destination_;
  const int first_expert_;
  const int experts_;
  const int columns_;
};

}  // namespace expertd
