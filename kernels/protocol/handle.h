// Reading a handle. It lies in the caller's memory, so nothing in it is taken on trust.
#pragma once

#include "kernels/protocol/block.h"

namespace expertd {

template <class T, class Team>
EXPERTD_HD T* InHandle(const Context<Team>& c, uint64_t offset) {
  return At<T>(c.command.buffer(kHandle), offset);
}

/// What a dispatch writes into its handle as `dispatch`: positive, and the same on every rank.
EXPERTD_HD int32_t DispatchName(int lane, uint64_t sequence) {
  return static_cast<int32_t>((sequence * kLanes + lane) % (uint64_t{1} << 30)) + 1;
}

/// Why the command cannot use the handle, if it cannot.
template <class Team>
EXPERTD_HD Fault FaultInHandle(const Context<Team>& c, const HandleHeader& handle) {
  Fault fault;
  const auto expect = [&](Field field, int32_t found, int32_t wanted) {
    if (found == wanted) return;
    fault = {Cause::kBadHandle, c.rank(), static_cast<int64_t>(field), found, wanted};
  };
  // The last difference is the one reported, so the most telling come last.
  const Shape& shape = c.shape();
  expect(Field::kTokens, handle.tokens, c.command.tokens);
  expect(Field::kMaxTokens, handle.max_tokens, shape.max_tokens);
  expect(Field::kTopk, handle.topk, shape.topk);
  expect(Field::kExperts, handle.experts, shape.experts);
  expect(Field::kLayout, static_cast<int32_t>(handle.layout), static_cast<int32_t>(shape.layout));
  expect(Field::kRanks, handle.ranks, c.ranks());
  if (handle.dispatch <= 0) fault = {Cause::kPoisonedHandle, c.rank()};
  expect(Field::kMagic, handle.magic, kHandleMagic);
  return fault;
}

}  // namespace expertd
