// The weight with which each row of a rank's own tokens enters its sum.
//
// A combine places rows by the ids of its dispatch, which the handle keeps. The caller may give
// other ids with its weights. The given ids only decide each dispatched id's weight, and a
// dispatched id that is no longer among them gets kLeftOut.
#pragma once

#include "kernels/protocol/handle.h"

namespace expertd {

/// The `ids` and `weights` of a combine, and the ids of its dispatch. All are [tokens][topk].
struct GivenIds {
  const Sent* sent;
  const std::byte* ids;
  /// Null if every weight is 1.
  const float* weights;
  IdType id_type;
  int topk;
  bool by_expert;

  EXPERTD_HD int64_t id(int64_t index) const {
    if (id_type == IdType::kInt64) return reinterpret_cast<const int64_t*>(ids)[index];
    return reinterpret_cast<const int32_t*>(ids)[index];
  }
  EXPERTD_HD bool differs(int64_t index) const { return id(index) != sent[index].expert; }
};

template <class Context>
EXPERTD_HD GivenIds GivenIdsOf(const Context& c) {
  return {InHandle<Sent>(c, c.geometry.handle.sent),
          c.buffer(kIds),
          c.template buffer<float>(kWeights),
          c.command.id_type,
          c.shape().topk,
          ByExpert(c)};
}

/// Turns a caller's weight of -0, which would read as kLeftOut, into +0. The sums are the same.
EXPERTD_HD float Counted(float weight) { return IsLeftOut(weight) ? 0.0F : weight; }

/// Whether the id at `index` of [tokens][topk] repeats an earlier one of its token.
EXPERTD_COLD bool Repeats(const Sent* ids, int index, int topk) {
  bool repeats = false;
  EXPERTD_ROLLED
  for (int earlier = index - index % topk; earlier < index; ++earlier) {
    repeats |= ids[earlier].expert == ids[index].expert;
  }
  return repeats;
}

/// Whether the given id at `index` names no expert, or one that its token was dispatched to.
EXPERTD_COLD bool IsDispatched(GivenIds given, int index) {
  const int first = index - index % given.topk;
  bool found = given.id(index) < 0;
  EXPERTD_ROLLED
  for (int i = first; i < first + given.topk; ++i) found |= given.sent[i].expert == given.id(index);
  return found;
}

/// The weight of the dispatched id at `index`, in a token whose ids have changed. An expert's n-th
/// occurrence among the dispatched ids takes the weight of its n-th among the given ids. Its last
/// occurrence also takes the weights of any further ones.
EXPERTD_COLD float WeightAfterChange(GivenIds given, int index) {
  const int first = index - index % given.topk;
  const int expert = given.sent[index].expert;
  int earlier = 0;
  bool last = true;
  EXPERTD_ROLLED
  for (int i = first; i < first + given.topk; ++i) {
    if (given.sent[i].expert != expert) continue;
    earlier += i < index ? 1 : 0;
    last &= i <= index;
  }
  float weight = BitCast<float>(kLeftOut);
  EXPERTD_ROLLED
  for (int i = first; i < first + given.topk; ++i) {
    if (given.id(i) != expert || earlier-- > 0) continue;
    weight = Counted(weight + (given.weights != nullptr ? given.weights[i] : 1.0F));
    if (!last) break;
  }
  return weight;
}

/// Whether the ids of the token at `first` differ from its dispatch's. A whole warp calls this.
template <class Context>
EXPERTD_HD bool IdsHaveChanged(const Context& c, int64_t first) {
  const GivenIds given = GivenIdsOf(c);
  return given.ids != nullptr &&
         c.team.IdsWhere(given.topk, [&](int k) { return given.differs(first + k); }) != 0;
}

/// IdsHaveChanged() for the token of the id at `index`, by a single thread.
EXPERTD_COLD bool HasChanged(GivenIds given, int index) {
  const int first = index - index % given.topk;
  bool changed = false;
  EXPERTD_ROLLED
  for (int i = first; i < first + given.topk; ++i) changed |= given.differs(i);
  return changed;
}

/// The weight of the dispatched id at `index` of this rank's [tokens][topk]. `changed` is
/// IdsHaveChanged() of its token.
EXPERTD_HD float WeightOf(const GivenIds& given, int index, bool expanded, bool changed) {
  if (EXPERTD_RARELY(changed)) return WeightAfterChange(given, index);
  if (given.weights != nullptr)
    return given.by_expert ? Counted(given.weights[index]) : given.weights[index];
  return expanded && Repeats(given.sent, index, given.topk) ? 0.0F : 1.0F;
}

/// Fails the combine if the id given at `index` was not dispatched.
template <class Context>
EXPERTD_HD void CheckDispatched(Context& c, int index) {
  const GivenIds given = GivenIdsOf(c);
  if (IsDispatched(given, index)) return;
  c.Fail({Cause::kUndispatched, c.rank(), c.geometry.by_topk.Into(index), given.id(index)});
}

/// WeightOf() with CheckDispatched(). A split call checks only in its receive half, to fail once.
template <class Context>
EXPERTD_HD float WeightOf(Context& c, int64_t index, bool changed) {
  if (EXPERTD_RARELY(changed) && c.receives()) CheckDispatched(c, static_cast<int>(index));
  return WeightOf(GivenIdsOf(c), static_cast<int>(index), IsExpanded(c), changed);
}

/// WeightOf() for a single thread, which compares all of the token's ids itself.
template <class Context>
EXPERTD_HD float WeightOf(Context& c, int64_t index) {
  const GivenIds given = GivenIdsOf(c);
  return WeightOf(c, index, given.ids != nullptr && HasChanged(given, static_cast<int>(index)));
}

/// Whether each of a combine's `out_weights` is a sum over ranks, and not that of its id's rank.
template <class Context>
EXPERTD_HD bool SumsWeights(const Context& c) {
  return c.by_token() && c.command.whole_weights == 0;
}

}  // namespace expertd
