// Dispatch, and count, which is a dispatch that stops once it knows the totals.
#pragma once

#include "kernels/protocol/dispatch_receive.h"
#include "kernels/protocol/dispatch_send.h"
#include "kernels/protocol/padding.h"

namespace expertd {

/// What the first round tells of the whole operation.
struct DispatchOutcome {
  int rounds = 1;
  int largest_batch = 0;
  bool delivers = false;
};

/// Fails the dispatch unless its outputs can hold what the totals announce.
template <class Context, class Totals>
EXPERTD_HD bool CheckCapacity(Context& c, const Totals& totals) {
  auto received = static_cast<int>(totals.start(c.ranks()));
  if (IsExpanded(c) && LocalExperts(c) != 0) {
    received = Max(received, static_cast<int>(totals.padding_end(LocalExperts(c) - 1)));
  }
  if (received <= c.geometry.capacity) return true;
  c.Fail({Cause::kOverflow, c.rank(), 0, received, c.geometry.capacity});
  StoreRelaxed<Scope::kGpu>(c.lane(c.rank()).after_overflow, c.state.sequence + 2);
  return false;
}

template <class Context>
EXPERTD_HD DispatchOutcome OpenDispatch(Context& c) {
  DispatchOutcome outcome;
  if (c.op() == Op::kCount) return outcome;
  EXPERTD_ROLLED
  for (int source = 0; source < c.ranks(); ++source) {
    outcome.rounds = Max(outcome.rounds, c.block.sources[source].rounds);
    outcome.largest_batch = Max(outcome.largest_batch, c.block.sources[source].batch_tokens);
  }
  // A rank that overflows still takes every round, since its peers need its rows.
  outcome.delivers = CheckCapacity(c, TotalsOf(c)) && CheckSameSources(c);
  return outcome;
}

/// Returns the largest batch of any rank.
template <class Context>
EXPERTD_HD int Dispatch(Context& c) {
  const Fault fault = OpenReusedHandle(c);
  DispatchOutcome outcome;
  EXPERTD_ROLLED
  for (int round = 0; round < outcome.rounds; ++round) {
    // A split call has no rows beyond its first round, but answers the rounds of fused peers.
    if (c.sends() || round != 0) SendDispatch(c, round, fault);
    if (!c.receives()) return 0;
    const bool published =
        AwaitPublications(c) &&
        ReadHeaders(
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
  if (outcome.delivers) ClearPadding(c, TotalsOf(c));
  return outcome.largest_batch;
}

/// Whether the command has `after_count`, and the lane's last operation was a count that failed.
template <class Context>
EXPERTD_HD bool FollowsFailedCount(const Context& c) {
  return c.command.after_count != 0 &&
         LoadRelaxed<Scope::kGpu>(c.lane(c.rank()).after_failed_count) == c.state.sequence + 1;
}

/// Writes the counts and the handle's header, or zeros and poison unless the dispatch has
/// `succeeded`. One block calls this, and each output has a warp of its own.
template <class Context, class Totals>
EXPERTD_HD void CloseDispatch(Context& c, const Totals& totals, bool succeeded, int largest_batch) {
  const Command& command = c.command;
  const int experts = LocalExperts(c);
  const int ranks = c.ranks();
  const auto for_each = [&](int warp, int32_t* to, int count, auto value) {
    if (to == nullptr) return;
    ForEachFromWarp(c.team, warp, count,
                    [&](int i) { to[i] = succeeded ? static_cast<int32_t>(value(i)) : 0; });
  };
  for_each(2, c.template buffer<int32_t>(kExpertCounts), experts,
           [&](int expert) { return totals.rows(expert); });
  if (PacksExperts(c)) {
    for_each(4, c.template buffer<int32_t>(kExpertEnds), 2 * experts, [&](int i) {
      return i < experts ? totals.rows_end(i) : totals.padding_end(i - experts);
    });
  }
  for_each(8, c.template buffer<int32_t>(kSourceCounts), ByExpert(c) ? experts * ranks : ranks,
           [&](int i) -> uint32_t {
             if (!ByExpert(c)) return totals.start(i + 1) - totals.start(i);
             const int expert = c.geometry.by_ranks.Into(i);
             return totals.from(i - expert * ranks, expert);
           });
  if (c.op() == Op::kCount && c.team.thread() == 0) {
    StoreRelaxed<Scope::kGpu>(c.lane(c.rank()).after_failed_count,
                              succeeded ? 0 : c.state.sequence + 2);
  }
  if (c.op() == Op::kCount || c.reuses_handle()) return;
  for_each(1, InHandle<int32_t>(c, HandleLayout::kStarts), ranks + 1,
           [&](int source) { return totals.start(source); });
  if (c.team.thread() != 0) return;
  HandleHeader handle = HandleFor(c);
  handle.largest_batch = largest_batch;
  handle.dispatch = succeeded ? DispatchName(command.lane, c.state.sequence) : 0;
  handle.origin = c.view.control(c.rank()).origin;
  EXPERTD_ROLLED
  for (int source = 0; EXPERTD_RARELY(c.masks()) && succeeded && source < ranks; ++source) {
    if (c.lacks(source)) handle.partial = 1;
  }
  if (IsExpanded(c) && succeeded) {
    handle.alignment = static_cast<int16_t>(c.geometry.alignment);
    int used = experts;
    EXPERTD_ROLLED
    while (used > 0 && totals.rows(used - 1) == 0 && c.geometry.alignment != 1) --used;
    handle.rows = used == 0 ? 0 : static_cast<int32_t>(totals.rows_end(used - 1));
  }
  *InHandle<HandleHeader>(c, 0) = handle;
}

}  // namespace expertd
