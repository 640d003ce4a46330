// What the planner writes for a node: the routing in its node batch, and its ranks' control
// messages.
#pragma once

#include "kernels/protocol/combine_send.h"
#include "kernels/protocol/plan.h"
#include "kernels/relay/post.h"

namespace expertd {

/// Plans the round that `extent` describes, with a whole block. With `totals` it goes on to count
/// the rest of the batch.
template <class Context>
EXPERTD_HD void PlanNode(Context& c, int node, Extent extent, Chunks chunks, bool first_round,
                         bool totals) {
  const int first_rank = c.first_rank(node);
  const int ranks = c.first_rank(node + 1) - first_rank;
  const bool combine = c.op() == Op::kCombine;
  const float* weights = c.command.template buffer<float>(kWeights);
  std::byte* const node_batch = c.slot_to(c.relay_on(node));
  const auto weight = [&](int index) {
    return combine ? WeightOf(c, index) : weights != nullptr ? weights[index] : 0.0F;
  };
  const auto write = [&](const PlannedId& id) {
    std::byte* entry = node_batch + c.entry_offset(id.place);
    c.visits_of(entry)[id.k] = {id.expert, id.entry, id.position, id.weight};
    if (id.k == 0) *c.tag_of(entry) = {id.token, weights != nullptr};
    if (id.expert >= 0)
      c.places()[(id.token - extent.first_token) * c.shape().topk + id.k] = id.place;
  };

  auto& sent = c.lane(c.rank()).sent;
  Planner<true, Context> planner(c, first_rank, ranks);
  planner.Start(first_round ? nullptr : sent[(c.state.step + 1) % kDepth]);
  // The rest of the batch comes last, as if it were one more chunk.
  EXPERTD_ROLLED
  for (int chunk = 0, count = chunks.count(); chunk <= count; ++chunk) {
    const bool rest = chunk == count;
    if (rest) planner.Save(sent[c.state.step % kDepth]);
    if (rest && !totals) break;
    const int first = extent.first_token + chunks.first(chunk);
    planner.Scan(first, rest ? extent.batch_tokens : first + chunks.size(chunk), !rest, weight,
                 write);
    ForEachOnLastThreads(c.team, rest ? 0 : ranks * kMaxChunks, [&](int i) {
      if (i % kMaxChunks < chunk) return;
      const int reader = first_rank + i / kMaxChunks;
      c.control_message_to(reader).chunks.ends[i % kMaxChunks] = planner.places();
      c.announced(reader).ends[i % kMaxChunks] = planner.places();
    });
  }
  if (totals) planner.WriteTotals();
  ForEach(c.team, ranks, [&](int rank) {
    Extent own = extent;
    if (totals) own.batch_entries = planner.entries(rank);
    if (combine) own.batch_entries = EntriesFrom(c, first_rank + rank);
    WriteHeader(c, first_rank + rank, own, planner.fault());
  });
}

/// Shares the nodes out among the blocks.
template <class Context>
EXPERTD_HD void PlanNodes(Context& c, const Extent& extent, Chunks chunks, bool first_round,
                          bool totals) {
  c.team.DrainRows();  // The planner's scratch may overlap rows that are in flight.
  ForEachOwnPeer(c, c.nodes(),
                 [&](int node) { PlanNode(c, node, extent, chunks, first_round, totals); });
}

}  // namespace expertd
