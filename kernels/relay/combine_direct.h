// A combine whose rows go straight to their owners. A send half must go direct: it cannot wait for
// the weights, and no relay has SMs until the receive half. So must a combine that rounds once, and
// any combine under the policy `mask`, where no rank's rows may depend on a third rank.
#pragma once

#include "kernels/protocol/combine_send.h"
#include "kernels/relay/combine_sum.h"

namespace expertd {

/// After ListOwnRows(): copies the entry's `x_weights` behind its row, if they travel.
template <class Context>
EXPERTD_HD void CarryWeights(Context& c, int entry, std::byte* row) {
  const float* from = c.template buffer<float>(kXWeights);
  if (from == nullptr) return;
  if (!c.by_token()) return CopyRowWeights(c, CarriedWeights(c, row));
  ForEachId(c,
            [&](int k) { CarriedWeights(c, row)[k] = from[int64_t{entry} * c.shape().topk + k]; });
}

/// As ListExpertRows(), in either layout.
template <class Context>
EXPERTD_HD int ListOwnRows(Context& c, int entry, Part part, bool summed) {
  if (!c.by_token()) return ListExpertRows(c, entry, part, summed, false);
  if (c.team.lane_id() == 0) {
    std::byte* row = c.buffer(kX) + int64_t{entry} * c.geometry.x_stride + 2 * part.first;
    c.warp().terms[0] = {row, 1.0F, Fold::kClose};
    c.warp().token = TokenOfEntry(c, entry);
  }
  c.team.SyncWarp();
  return 1;
}

template <class Context>
EXPERTD_HD void PlaceOwnRows(Context& c, const ReturnRound& round) {
  const Geometry& g = c.geometry;
  FindRoundEntries(c, CombineRound{round.first_token, round.tokens, round.whole});
  PrefixOverRanks(c, c.block.round_starts,
                  [&](int owner) { return c.block.ends[owner] - c.block.begins[owner]; });
  c.team.Sync();
  ForEachEntry(
      c,
      [&](int owner, int index, Part part) {
        const int entry = c.block.begins[owner] + index;
        const int count = ListOwnRows(c, entry, part, false);
        const int64_t token = int64_t{c.warp().token} - round.first_token;
        if (count == 0 || !InRange(token, round.tokens)) return FailCorrupt(c, c.rank());
        std::byte* to = c.slot_to(owner) + ReturnOffset(c, round, token * g.unsummed_rows);
        if (part.first == 0) CarryWeights(c, entry, to);
        c.team.GatherRows(c.warp(), count, 2 * part.values, to + 2 * part.first, g.slot.row_stride);
      },
      [](bool) {});
}

/// How many rows PlaceOwnRows() has placed for an entry.
template <class Context>
EXPERTD_HD int RowsOfEntry(const Context& c, int entry) {
  if (c.by_token()) return 1;
  const int topk = c.shape().topk;
  const Received* ids = InHandle<Received>(c, c.geometry.handle.received) + int64_t{entry} * topk;
  int count = 0;
  EXPERTD_ROLLED
  for (int k = 0; k < topk; ++k) {
    bool distinct = ids[k].row >= 0;
    EXPERTD_ROLLED
    for (int earlier = 0; earlier < k && distinct; ++earlier)
      distinct = ids[earlier].row != ids[k].row;
    count += distinct ? 1 : 0;
  }
  return Min(count, c.geometry.unsummed_rows);
}

/// Writes this rank's rows into their owners' slots, with one put for each entry of another node.
template <class Context>
EXPERTD_HD void SendOwnRows(Context& c, const ReturnRound& round) {
  PlaceOwnRows(c, round);
  if (!GridArrive(c)) return;
  Revocation given_up;
  int owner = 0;
  ForEach(c.team, c.block.round_starts[c.ranks()], [&](int index) {
    EXPERTD_ROLLED
    while (index >= c.block.round_starts[owner + 1]) ++owner;
    const int entry = c.block.begins[owner] + index - c.block.round_starts[owner];
    if (given_up || c.view.is_local(owner) || c.lacks(owner)) return;
    const int64_t token = int64_t{TokenOfEntry(c, entry)} - round.first_token;
    if (!InRange(token, round.tokens)) return;
    const uint64_t offset = ReturnOffset(c, round, token * c.geometry.unsummed_rows);
    const uint64_t bytes = RowsOfEntry(c, entry) * c.geometry.slot.row_stride;
    given_up = Ship(c.team, c.port, c.view, PutToSlot(c, owner, offset, bytes));
  });
  Settle(c, given_up);
}

}  // namespace expertd
