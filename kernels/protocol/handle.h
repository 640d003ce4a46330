// Reading a handle. It lies in the caller's memory, so nothing in it is taken on trust.
#pragma once

#include "kernels/protocol/block.h"

namespace expertd {

template <class T, class Context>
EXPERTD_HD T* InHandle(const Context& c, uint64_t offset) {
  return At<T>(c.buffer(kHandle), offset);
}

/// What a dispatch writes into its handle as `dispatch`: positive, and the same on every rank.
EXPERTD_HD int32_t DispatchName(int lane, uint64_t sequence) {
  return static_cast<int32_t>((sequence * kLanes + lane) % (uint64_t{1} << 30)) + 1;
}

/// The header that a dispatch of the command's shape and tokens writes, as far as those decide it.
template <class Context>
EXPERTD_HD HandleHeader HandleFor(const Context& c) {
  const Shape& shape = c.shape();
  return {kHandleMagic,
          static_cast<int16_t>(c.ranks()),
          static_cast<int16_t>(c.rank()),
          shape.layout,
          shape.experts,
          shape.topk,
          shape.max_tokens,
          c.command.tokens};
}

EXPERTD_COLD Fault ExplainHandle(HandleHeader found, HandleHeader wanted, int rank) {
  Fault fault;
  const auto expect = [&](Field field, int32_t value, int32_t expected) {
    if (value != expected)
      fault = {Cause::kBadHandle, rank, static_cast<int64_t>(field), value, expected};
  };
  // The last difference is the one reported, so the most telling come last.
  expect(Field::kTokens, found.tokens, wanted.tokens);
  expect(Field::kMaxTokens, found.max_tokens, wanted.max_tokens);
  expect(Field::kTopk, found.topk, wanted.topk);
  expect(Field::kExperts, found.experts, wanted.experts);
  expect(Field::kLayout, static_cast<int32_t>(found.layout), static_cast<int32_t>(wanted.layout));
  expect(Field::kRank, found.rank, wanted.rank);
  expect(Field::kRanks, found.ranks, wanted.ranks);
  if (found.dispatch <= 0) fault = {Cause::kPoisonedHandle, rank};
  expect(Field::kMagic, found.magic, wanted.magic);
  return fault;
}

/// Why the command cannot use the handle, if it cannot.
template <class Context>
EXPERTD_HD Fault FaultInHandle(const Context& c, const HandleHeader& found) {
  const HandleHeader wanted = HandleFor(c);
  const bool fits = found.magic == wanted.magic && found.ranks == wanted.ranks &&
                    found.rank == wanted.rank && found.layout == wanted.layout &&
                    found.experts == wanted.experts && found.topk == wanted.topk &&
                    found.max_tokens == wanted.max_tokens && found.tokens == wanted.tokens &&
                    found.dispatch > 0;
  if (!fits) return ExplainHandle(found, wanted, c.rank());
  // With another alignment, the rows would not land where the handle says.
  if (IsExpanded(c) && c.op() != Op::kCombine && found.alignment != c.geometry.alignment) {
    return {Cause::kBadHandle, c.rank(), static_cast<int64_t>(Field::kAlignment), found.alignment,
            c.geometry.alignment};
  }
  return {};
}

/// Checks the handle of a dispatch that reuses one, and notes its dispatch in c.dispatch.
template <class Context>
EXPERTD_HD Fault OpenReusedHandle(Context& c) {
  if (!c.reuses_handle()) return {};
  const HandleHeader handle = *InHandle<HandleHeader>(c, 0);
  const Fault fault = FaultInHandle(c, handle);
  c.dispatch = fault ? -1 : handle.dispatch;
  return fault;
}

}  // namespace expertd
