// Dispatch and count in a relayed group.
#pragma once

#include "kernels/protocol/dispatch.h"
#include "kernels/relay/arrival.h"
#include "kernels/relay/plan.h"

namespace expertd {

/// Lists in warp.terms the token's entry in the node batch of each node that it goes to, plus
/// `offset`. `index` is its place in the round.
template <class Context>
EXPERTD_HD void ListEntries(Context& c, int token, int index, uint64_t offset) {
  WarpState& warp = c.warp();
  const int topk = c.shape().topk;
  ForEachId(c, [&](int k) {
    const int64_t id = LoadId(c, token * topk + k);
    const bool valid = InRange(id, c.shape().experts);
    warp.ranks[k] = valid ? c.node_of(c.geometry.experts.rank_of(static_cast<int>(id))) : -1;
    warp.rows[k] = c.places()[index * topk + k];
  });
  ForEachId(c, [&](int k) {
    const int node = warp.ranks[k];
    const bool first = LowestBit(c.team.IdsLike(topk, warp.ranks, k)) == k && node >= 0 &&
                       InRange(warp.rows[k], c.geometry.round_tokens);
    warp.terms[k].row =
        first ? c.slot_to(c.relay_on(node)) + c.entry_offset(warp.rows[k]) + offset : nullptr;
  });
}

/// Reads each row of a chunk once, and packs it for each node.
template <class Context>
EXPERTD_HD void PackRows(Context& c, int first_token, int first_index, int tokens) {
  ForEachPart(
      c, c.team.blocks(), tokens,
      [&](int in_chunk, Part part) {
        const int index = first_index + in_chunk;
        PublishRow(c, first_token + index, part, c.shape().topk,
                   static_cast<int64_t>(c.geometry.slot.row_stride),
                   [&](int offset) { ListEntries(c, first_token + index, index, offset); });
      },
      [](bool) {});
}

/// Packs and puts the node batches. Each chunk is on the wire while the next is packed.
template <class Context>
EXPERTD_HD void SendNodeBatches(Context& c, int round, const Fault& fault) {
  const Extent extent = DispatchExtent(c, round);
  const Chunks chunks = ChunksOf(c, fault ? 0 : extent.tokens, c.entry_bytes());
  if (fault) {
    WriteBareControlMessages(c, fault, [](int) { return Extent{}; });
  } else {
    PlanNodes(c, extent, chunks, round == 0, round == 0);
  }
  if (chunks.tokens != 0) {
    GridArrive(c);
    GridRelease(c);
  }
  EXPERTD_ROLLED
  for (int chunk = 0; chunk < chunks.count() && !c.broken; ++chunk) {
    PackRows(c, extent.first_token, chunks.first(chunk), chunks.size(chunk));
    if (GridArrive(c)) Post(c, round == 0 ? c.geometry.slot.records : kHeaderBytes, chunk, chunk);
  }
}

/// Delivers a part of a packed entry, if its token names any of this rank's experts.
template <class Context>
EXPERTD_HD void Unpack(Context& c, int source, std::byte* packed, Part part) {
  WarpState& warp = c.warp();
  const uint32_t own = LoadVisits(c, source, packed);
  if (own == 0) return;
  const int token = warp.token;
  const int entry = OwnEntry(c, source, own);
  if (entry < 0 || !InRange(token, c.block.sources[source].batch_tokens)) {
    return FailCorrupt(c, source);
  }
  ForEachId(c, [&](int k) {
    const bool named = (own >> k & 1) != 0;
    const int expert = named ? warp.experts[k] - c.geometry.experts.first(c.rank()) : -1;
    const int position = named && !c.by_token() ? c.visits_of(packed)[k].position : 0;
    PlaceChoice(c, source, entry, k, {token, expert, position, warp.weights[k]});
  });
  DeliverEntry(c, entry, part, packed, At<uint32_t>(packed, c.geometry.slot.row_stride), 1);
}

/// Delivers each chunk while the next is on its way. A rank that delivers nothing still relays.
template <class Context>
EXPERTD_HD void ReceiveNodeBatches(Context& c, bool delivers) {
  EXPERTD_ROLLED
  for (int chunk = 0;; ++chunk) {
    const bool more = FindChunk(c, chunk, c.masks() ? kMaxChunks - 1 : chunk, [&](int source) {
      return delivers && EntriesFrom(c, source) != 0;
    });
    ForEachEntry(
        c,
        [&](int source, int index, Part part) {
          Unpack(c, source, c.entry_from(source, c.block.begins[source] + index), part);
        },
        [](bool) {});
    if (!more) return;
    AwaitNodeBatches(c, chunk + 1);
    if (!GridRelease(c)) return;
  }
}

/// Returns the largest batch of any rank.
template <class Context>
EXPERTD_HD int RelayDispatch(Context& c) {
  const Fault fault = OpenReusedHandle(c);
  DispatchOutcome outcome;
  EXPERTD_ROLLED
  for (int round = 0; round < outcome.rounds; ++round) {
    if (c.sends()) SendNodeBatches(c, round, fault);
    if (!c.receives()) return 0;
    const bool arrived = OpenStep(c, [&](const Extent& e) { return IsInBounds(c, e); });
    if (arrived && round == 0) {
      LoadTotals(c);
      c.team.Sync();
      PlaceSources(c);
      c.team.Sync();
      outcome = OpenDispatch(c);
    }
    if (arrived) ReceiveNodeBatches(c, outcome.delivers);
    FreeSlots(c, arrived, round + 1 < outcome.rounds);
    ++c.state.step;
    if (!arrived || c.broken) break;
  }
  PadOutIds(c, outcome.delivers ? c.block.starts[c.ranks()] : 0);
  if (outcome.delivers) ClearPadding(c, TotalsOf(c));
  return outcome.largest_batch;
}

}  // namespace expertd
