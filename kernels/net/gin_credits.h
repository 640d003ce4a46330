// Keeps a GIN queue from filling up, since a put into a full one spins with no way out.
#pragma once

#include "kernels/abi/portable.h"

namespace expertd {

/// Operations on a queue take tickets, and consecutive tickets form a batch. Batch n may start once
/// all batches up to n - 2 have finished. Batches alternate between two GIN counters. With a single
/// counter, later completions could hide a stuck operation, whose queue entry is never freed.
struct GinCredits {
  static constexpr int kCounters = 2;
  static constexpr int kCounterBits = 56;
  /// Three batches can lie behind a stuck operation, at two entries an operation.
  static constexpr int kEntriesOfTicket = 8;

  /// A batch has 2^shift tickets.
  int32_t shift;

  /// For a queue of `depth` entries, at least kEntriesOfTicket.
  static GinCredits ForDepth(uint32_t depth) { return {BitWidth(depth / kEntriesOfTicket) - 1}; }

  EXPERTD_HD int64_t BatchOf(uint64_t ticket) const {
    return static_cast<int64_t>(ticket >> shift);
  }
  EXPERTD_HD static int CounterOf(int64_t batch) { return static_cast<int>(batch & 1); }

  /// The value of a batch's counter once it has finished. It is negative for batches before 0.
  EXPERTD_HD int64_t After(int64_t batch) const { return ((batch >> 1) + 1) * size(); }
  /// As After(batch), counting only the batch's operations among the first `tickets`.
  EXPERTD_HD int64_t After(int64_t batch, uint64_t tickets) const {
    return After(batch - kCounters) + Min(static_cast<int64_t>(tickets) - batch * size(), size());
  }

  /// Whether `counter` has reached `target`, by a signed comparison that survives the wrap.
  EXPERTD_HD static bool Reached(uint64_t counter, int64_t target) {
    return static_cast<int64_t>((counter - target) << (64 - kCounterBits)) >= 0;
  }

  EXPERTD_HD int64_t size() const { return int64_t{1} << shift; }
};

}  // namespace expertd
