// Counts a tile of tokens at a time, with a bit for each token and each expert, rank or node.
#pragma once

#include "kernels/protocol/handle.h"
#include "kernels/protocol/work.h"

namespace expertd {

/// The id at `index` of [tokens][topk], not yet checked.
template <class Context>
EXPERTD_HD int64_t LoadId(const Context& c, int index) {
  if (c.reuses_handle()) return InHandle<Sent>(c, c.geometry.handle.sent)[index].expert;
  if (c.command.id_type == IdType::kInt64) return c.template buffer<int64_t>(kIds)[index];
  return c.template buffer<int32_t>(kIds)[index];
}

/// Keeps a tile's ids in scratch.experts, with -1 for one out of range, and calls visit(token, id)
/// for each, where `token` counts from `first`. It ends in a block barrier.
template <class Context, class Visitor>
EXPERTD_HD void ForEachIdOfTile(Context& c, PlanScratch& scratch, int first, int tokens,
                                Visitor visit) {
  // In a persistent kernel these lie in shared memory, where a load waits for the earlier stores.
  const int topk = c.shape().topk;
  const int experts = c.shape().experts;
  const Divisor by_topk = c.geometry.by_topk;
  uint32_t first_bad = 0;
  ForEachLoaded<true>(
      c, tokens * topk, [&](int i) { return LoadId(c, first * topk + i); },
      [&](uint32_t i, int64_t id) {
        const bool valid = id >= -1 && id < experts;
        first_bad = Max(first_bad, valid ? 0 : ~(first * topk + i));
        const int kept = valid ? static_cast<int>(id) : -1;
        scratch.experts[i] = static_cast<int16_t>(kept);
        visit(by_topk.Into(i), kept);
      });
  if (EXPERTD_RARELY(first_bad != 0)) BlockMax(scratch.first_bad, first_bad);
  c.team.Sync();
}

/// Names the first id out of range, if there was one. `first_bad` is as in PlanScratch.
template <class Context>
EXPERTD_HD Fault BadIdFault(const Context& c, uint32_t first_bad) {
  if (!EXPERTD_RARELY(first_bad != 0)) return {};
  const int index = static_cast<int>(~first_bad);
  return {Cause::kBadExpert, c.rank(), index / c.shape().topk, LoadId(c, index), c.shape().experts};
}

/// A bitmap with a column for each expert, rank or node. A token that names one twice sets one bit,
/// and so takes one place. A whole block calls Clear() and Accumulate(), which end in a barrier.
struct TokenBitmap {
  PlanScratch& scratch;
  int columns;

  EXPERTD_HD int tile_tokens(Divisor by_topk) const {
    return 32 * Min(Max(PlanScratch::kBitmapWords >> BitWidth(columns - 1), 1),
                    by_topk.Into(PlanScratch::kTileIds / 32));
  }

  template <class Team>
  EXPERTD_HD void Clear(Team& team, int tokens) const {
    ForEach(team, CeilDiv(tokens, 32) * columns, [&](int at) { scratch.bitmap[at] = 0; });
    team.Sync();
  }

  EXPERTD_HD void Set(uint32_t token, int column) const {
    BlockOr(scratch.bitmap[word(token, column)], uint32_t{1} << token % 32);
  }
  EXPERTD_HD bool Has(uint32_t token, int column) const {
    return (scratch.bitmap[word(token, column)] >> token % 32 & 1) != 0;
  }

  /// Adds each column's bits to its `running` count.
  template <class Context>
  EXPERTD_HD void Accumulate(Context& c, int tokens, uint32_t* running) const {
    // A load from shared memory waits for earlier stores, so several loads go before any store.
    constexpr int kInFlight = 8;
    ForEach(c.team, columns, [&](int column) {
      uint32_t count = running[column];
      EXPERTD_ROLLED
      for (int first = 0; first < tokens; first += 32 * kInFlight) {
        uint32_t words[kInFlight];
        EXPERTD_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          words[n] =
              first + 32 * n < tokens ? scratch.bitmap[word(first, column) + n * columns] : 0;
        }
        EXPERTD_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          if (first + 32 * n < tokens) scratch.before[word(first, column) + n * columns] = count;
          count += PopCount(words[n]);
        }
      }
      running[column] = count;
    });
    c.team.Sync();
  }

  /// After Accumulate(): the column's count before the token.
  EXPERTD_HD int Position(uint32_t token, int column) const {
    const int at = word(token, column);
    return static_cast<int>(scratch.before[at]) +
           PopCount(scratch.bitmap[at] & BitsBelow(static_cast<int>(token % 32)));
  }

  EXPERTD_HD int word(uint32_t token, int column) const {
    return static_cast<int>(token / 32) * columns + column;
  }
};

}  // namespace expertd
