// Combine in a relayed group. It goes through relays if every rank's call is fused, else direct.
#pragma once

#include "kernels/protocol/combine.h"
#include "kernels/relay/combine_relayed.h"
#include "kernels/relay/plan.h"

namespace expertd {

/// `own` is how this rank cuts its tokens into chunks. With round.direct, the rows are sent too.
template <class Context>
EXPERTD_HD void SendCombineControlMessages(Context& c, const ReturnRound& round, Chunks own,
                                           const Fault& fault) {
  Extent extent{Where::kPushed, round.direct ? 0 : 1, round.first_token, round.tokens};
  if (fault || round.direct) {
    WriteBareControlMessages(c, fault, [&](int owner) {
      if (!fault) extent.batch_entries = EntriesFrom(c, owner);
      return extent;
    });
  } else {
    PlanNodes(c, extent, own, round.first_token == 0, false);
  }
  if (round.direct && !fault) {
    SendOwnRows(c, round);
  } else {
    GridArrive(c);
  }
  Post(c, kHeaderBytes);
}

/// Some rank's call is split, so the fused ones send their rows direct after all.
template <class Context>
EXPERTD_HD void CatchUp(Context& c, const ReturnRound& round, bool sent) {
  if (!sent) {
    SendOwnRows(c, round);
    ForEachPresent(c, [&](int owner) {
      return RaiseStage(c, Signal::kControlMessage, owner, ReturnStage(0));
    });
  }
  ForEachPresent(c, [&](int source) {
    return c.block.sources[source].direct
               ? Revocation{}
               : AwaitStage(c, Signal::kControlMessage, source, ReturnStage(0));
  });
}

template <class Context>
EXPERTD_HD void ReceiveReturns(Context& c, ReturnRound round, Chunks own, const Fault& fault) {
  bool direct = false;
  bool fused = false;
  bool carries = false;
  ForEach(c.team, c.ranks(), [&](int source) {
    if (!c.block.sources[source].present) return;
    (c.block.sources[source].direct ? direct : fused) = true;
    carries |=
        c.control_message_from(source).header.agreement.values[static_cast<int>(Field::kXWeights)] >
        0;
  });
  const bool sent = round.direct;
  round.direct = c.team.SyncAny(direct);
  round.carries = c.team.SyncAny(carries);
  const bool mixed = round.direct && c.team.SyncAny(fused);
  if (!round.direct) SumThroughRelays(c, round);
  if (mixed) CatchUp(c, round, sent);
  // A fault here is in a split call's handle, which went bad after the send half told the peers.
  if (fault) return c.Fail(fault);
  if (round.direct) own.each = Max(own.tokens, 1);
  EXPERTD_ROLLED
  for (int chunk = 0; chunk < own.count(); ++chunk) {
    if (!round.direct) AwaitSums(c, chunk);
    if ((mixed || !round.direct) && !GridRelease(c)) return;
    SumReturns(c, round, own.first(chunk), own.size(chunk));
  }
}

template <class Context>
EXPERTD_HD void RelayCombine(Context& c) {
  HandleHeader handle;
  const Fault fault = OpenHandle(c, handle);
  const int largest_batch = fault ? 0 : TokensToCover(c, handle);
  ReturnRound round{0, 0, largest_batch <= c.geometry.round_tokens,
                    c.masks() || c.command.phase != Phase::kBoth || RoundsOnce(c)};
  do {
    round.tokens = Min(c.geometry.round_tokens, largest_batch - round.first_token);
    const int tokens = Max(Min(round.tokens, c.command.tokens - round.first_token), 0);
    const Chunks own = ChunksOf(c, tokens, c.geometry.slot.row_stride);
    if (c.sends()) SendCombineControlMessages(c, round, own, fault);
    if (!c.receives()) return;
    const bool arrived = OpenStep(c, [&](const Extent& e) {
      return fault ||
             (e.first_token == round.first_token && e.tokens == round.tokens &&
              (e.summed != 0 || round.direct || (c.geometry.unsummed_fits && round.whole)));
    });
    if (arrived) ReceiveReturns(c, round, own, fault);
    FreeSlots(c, arrived, round.first_token + round.tokens < largest_batch);
    ++c.state.step;
    if (!arrived || c.broken) return;
    round.first_token += round.tokens;
  } while (round.first_token < largest_batch);
}

}  // namespace expertd
