// A fused combine that sums within each node. Owners have sent their routing and weights as node
// batches. Chunk by chunk, each rank forms its part of each token. A relay adds up its node's
// parts, overwriting its own, and puts the sums to the owner. The owner adds up its own node's
// parts in the same way, and then the sums of all nodes.
#pragma once

#include "kernels/relay/combine_direct.h"

namespace expertd {

/// The stage of Signal::kControlMessage at which a chunk's parts or sums are in place.
EXPERTD_HD constexpr int ReturnStage(int chunk) { return kControlMessageStage + 1 + chunk; }

/// Lists the sum of this rank's rows for the entry `index` of an owner's node batch.
template <class Context>
EXPERTD_HD void OpenPart(Context& c, const ReturnRound& round, int owner, int index, Part part) {
  WarpState& warp = c.warp();
  std::byte* packed = c.entry_from(owner, index);
  const uint32_t own = LoadVisits(c, owner, packed);
  if (own == 0) return;
  const int token = warp.token;
  const int entry = OwnEntry(c, owner, own);
  const int terms = entry < 0 ? 0 : ListOwnRows(c, entry, part, true);
  if (terms == 0 || warp.token != token) return FailCorrupt(c, c.rank());
  ForEachId(c, [&](int i) {
    if (i >= terms) return;
    if (!c.by_token()) warp.terms[i].weight = warp.weights[warp.terms[i].origin];
    if (c.by_token() && c.tag_of(packed)->weighted != 0)
      warp.terms[i].weight = SumOfWeights(warp, own);
  });
  std::byte* to = c.slot_to(owner) + ReturnOffset(c, round, index);
  if (part.first == 0) CarryWeights(c, entry, to);
  if (c.team.lane_id() == 0) warp.sum = {to + 2 * part.first, terms, part.values, true};
}

/// Lists the sum of the node's parts for an entry of a node batch that this rank relays.
template <class Context>
EXPERTD_HD void OpenNodeSum(Context& c, const ReturnRound& round, int owner, int index, Part part) {
  WarpState& warp = c.warp();
  const int topk = c.shape().topk;
  const uint32_t own = LoadVisits(c, owner, c.entry_from(owner, index));
  ForEachId(c, [&](int k) { warp.same_rank[k] = c.team.IdsLike(topk, warp.ranks, k); });
  const uint32_t used = c.team.IdsWhere(
      topk, [&](int k) { return warp.ranks[k] >= 0 && TurnOf(c, warp.same_rank[k]) == k; });
  const int terms = PopCount(used);
  if (terms == 1 && own != 0) return;
  const uint64_t offset = c.mailbox(owner).staged + ReturnOffset(c, round, index);
  const auto row_of = [&](int k) {
    return warp.ranks[k] < 0 ? nullptr : c.view.window(warp.ranks[k]) + offset;
  };
  ForEachId(c, [&](int k) {
    if ((used >> k & 1) == 0) return;
    warp.terms[PopCount(used & BitsBelow(k))] = {row_of(k) + 2 * part.first, 1.0F, Fold::kAdd};
  });
  std::byte* to = c.view.window(c.rank()) + offset;
  if (round.carries && part.first == 0) {
    MergeCarriedWeights(c, warp.terms, terms, row_of, CarriedWeights(c, to));
  }
  if (c.team.lane_id() == 0) warp.sum = {to + 2 * part.first, terms, part.values, true};
}

template <class Context>
EXPERTD_HD bool Relays(const Context& c, int owner) {
  return !c.view.is_local(owner) && c.block.sources[owner].relay == c.rank();
}

/// Forms this rank's parts of a chunk, or with `of_node` the sums that it relays. Returns whether
/// any node batch has a later chunk.
template <class Context>
EXPERTD_HD bool SumChunk(Context& c, const ReturnRound& round, int chunk, bool of_node) {
  const bool more = FindChunk(c, chunk, chunk, [&](int owner) {
    return of_node ? Relays(c, owner) : EntriesFrom(c, owner) != 0;
  });
  ClearSum(c);
  ForEachEntry(
      c,
      [&](int owner, int in_chunk, Part part) {
        const int index = c.block.begins[owner] + in_chunk;
        of_node ? OpenNodeSum(c, round, owner, index, part)
                : OpenPart(c, round, owner, index, part);
      },
      [&](bool last) { WorkOffSums(c, last); });
  return more;
}

template <class Context>
EXPERTD_HD void PostSums(Context& c, const ReturnRound& round, int chunk) {
  ForEachPresent(c, [&](int owner) -> Revocation {
    if (!Relays(c, owner)) return {};
    const ChunkEnds& chunks = c.control_message_from(owner).chunks;
    const int entries = chunks.end(chunk) - chunks.begin(chunk);
    if (entries == 0) return {};
    const Put put = PutToSlot(c, owner, ReturnOffset(c, round, chunks.begin(chunk)),
                              entries * c.geometry.slot.row_stride);
    return DeliverStage(c, put, Signal::kControlMessage, ReturnStage(chunk));
  });
}

template <class Context>
EXPERTD_HD void AwaitSums(Context& c, int chunk) {
  ForEachPresent(c, [&](int relay) -> Revocation {
    if (c.view.is_local(relay) || c.relay_on(c.node_of(relay)) != relay) return {};
    const ChunkEnds& chunks = c.announced(relay);
    if (chunks.end(chunk) == chunks.begin(chunk)) return {};
    return AwaitStage(c, Signal::kControlMessage, relay, ReturnStage(chunk));
  });
}

/// Forms this rank's parts, and forms and puts the node sums that it relays. SumReturns() follows.
template <class Context>
EXPERTD_HD void SumThroughRelays(Context& c, const ReturnRound& round) {
  bool more = true;
  EXPERTD_ROLLED
  for (int chunk = 0; more; ++chunk) {
    EXPERTD_ROLLED
    for (int of_node = 0; of_node < 2; ++of_node) {
      more = SumChunk(c, round, chunk, of_node != 0);
      GridArrive(c);
      if (of_node != 0) break;
      MeetNode(c, ReturnStage(chunk));
      if (!GridRelease(c)) return;
    }
    PostSums(c, round, chunk);
  }
}

}  // namespace expertd
