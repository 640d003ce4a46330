// The order of a token's rows in its sum, which every protocol takes from here. expertd.h specifies
// it for callers.
#pragma once

#include "kernels/protocol/block.h"

namespace expertd {

/// When the rank or node that `ids` name has its turn: by the first of those ids, or by the last.
template <class Context>
EXPERTD_HD int TurnOf(const Context& c, uint32_t ids) {
  return SumOrderOf(c) == SumOrder::kBiasesLast ? LowestBit(ids) : BitWidth(ids) - 1;
}

/// The sort key of the row for the id `k`: by node, then by rank, and then by id. `same_rank` and
/// `same_node` have a bit for each id of the token that leads to the same one.
template <class Context>
EXPERTD_HD int TermKey(const Context& c, int k, uint32_t same_rank, uint32_t same_node = 1) {
  static_assert(kMaxTopk == 32);
  return RoundsOnce(c) ? k : (TurnOf(c, same_node) * 32 + TurnOf(c, same_rank)) * 32 + k;
}

/// Those of the ids in `used` whose rows come before that of the id `k`, given key_of(id).
template <class KeyOf>
EXPERTD_HD uint32_t IdsAhead(int k, uint32_t used, KeyOf key_of) {
  const int key = key_of(k);
  uint32_t ahead = 0;
  EXPERTD_ROLLED
  for (; used != 0; used &= used - 1) {
    if (key_of(LowestBit(used)) < key) ahead |= used & ~(used - 1);
  }
  return ahead;
}

}  // namespace expertd
