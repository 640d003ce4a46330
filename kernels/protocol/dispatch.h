// Dispatch, and count, which is a dispatch that stops once it knows the totals.
#pragma once

#include "kernels/protocol/dispatch_receive.h"
#include "kernels/protocol/dispatch_send.h"

namespace expertd {

/// What the first round tells of the whole operation.
struct DispatchOutcome {
  int rounds = 1;
  int most_tokens = 0;
  bool delivers = false;
};

template <class Team>
EXPERTD_HD DispatchOutcome OpenDispatch(Context<Team>& c) {
  DispatchOutcome outcome;
  if (c.command.op == Op::kCount) return outcome;
  EXPERTD_ROLLED
  for (int source = 0; source < c.ranks(); ++source) {
    outcome.rounds = Max(outcome.rounds, c.block.sources[source].rounds);
    outcome.most_tokens = Max(outcome.most_tokens, c.block.sources[source].batch_tokens);
  }
  const int received = c.block.starts[c.ranks()];
  outcome.delivers = received <= c.geometry.capacity;
  // A rank that overflows still takes every round, since its peers need its rows.
  if (!outcome.delivers) c.Fail({Cause::kOverflow, c.rank(), 0, received, c.geometry.capacity});
  return outcome;
}

/// Returns the largest batch of any rank.
template <class Team>
EXPERTD_HD int Dispatch(Context<Team>& c) {
  Fault fault;
  if (c.command.reuse_handle != 0) {
    const HandleHeader handle = *InHandle<HandleHeader>(c, 0);
    fault = FaultInHandle(c, handle);
    c.dispatch = fault ? -1 : handle.dispatch;
  }
  DispatchOutcome outcome;
  EXPERTD_ROLLED
  for (int round = 0; round < outcome.rounds; ++round) {
    if (c.sends()) SendDispatch(c, round, fault);
    if (!c.receives()) return 0;
    const bool published = AwaitPublications(
        c, [&] { round == 0 ? LoadTotals(c) : void(); },
        [&](int, const Extent& extent) { return SoundDispatchExtent(c, extent); });
    if (published) {
      if (round == 0) PlaceSources(c);
      PrefixOverRanks(c, c.block.round_starts, [&](int s) { return c.block.sources[s].entries; });
      c.team.Sync();
      if (round == 0) outcome = OpenDispatch(c);
      if (outcome.delivers) DeliverRows(c);
    }
    ++c.state.step;
    if (!published) break;
  }
  PadOutIds(c, outcome.delivers ? c.block.starts[c.ranks()] : 0);
  return outcome.most_tokens;
}

/// Writes the counts and the handle's header. Only the last block to finish knows whether the
/// dispatch succeeded in all of them, so it alone calls this.
template <class Team>
EXPERTD_HD void CloseDispatch(Context<Team>& c, bool succeeded, int most_tokens) {
  const Command& command = c.command;
  const int experts = LocalExperts(c);
  const int ranks = c.ranks();
  const auto for_each = [&](int32_t* to, int count, auto value) {
    if (to == nullptr) return;
    ForEach(c.team, count, [&](int i) { to[i] = succeeded ? static_cast<int32_t>(value(i)) : 0; });
  };
  for_each(command.buffer<int32_t>(kExpertCounts), experts,
           [&](int expert) { return RowsBefore(c, ranks, expert); });
  for_each(command.buffer<int32_t>(kSourceCounts), c.by_token() ? ranks : experts * ranks,
           [&](int i) -> uint32_t {
             if (c.by_token()) return c.block.starts[i + 1] - c.block.starts[i];
             return RowsBefore(c, i % ranks + 1, i / ranks) - RowsBefore(c, i % ranks, i / ranks);
           });
  if (command.op == Op::kCount || command.reuse_handle != 0) return;
  for_each(InHandle<int32_t>(c, HandleLayout::kStarts), ranks + 1,
           [&](int source) { return c.block.starts[source]; });
  if (c.team.thread() != 0) return;
  const Shape& shape = c.shape();
  *InHandle<HandleHeader>(c, 0) = {
      kHandleMagic,   ranks,       shape.layout,
      shape.experts,  shape.topk,  shape.max_tokens,
      command.tokens, most_tokens, succeeded ? DispatchName(command.lane, c.state.sequence) : 0};
}

}  // namespace expertd
