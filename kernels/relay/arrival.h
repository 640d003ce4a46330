// What the leader waits for, and how every block then reads the control messages.
#pragma once

#include "kernels/relay/post.h"

namespace expertd {

template <class Context>
EXPERTD_HD Revocation AwaitStage(Context& c, Signal kind, int source, int stage) {
  return AwaitSource(c.team, c.port, c.view, c.command.lane, kind, source, source,
                     c.at_stage(stage));
}

/// Waits until every node batch has landed up to the chunk `last`. Only a batch's relay reads its
/// signal from the network. A relay forwards its own signals before it waits for any other relay.
template <class Context>
EXPERTD_HD void AwaitNodeBatches(Context& c, int last) {
  EXPERTD_ROLLED
  for (int pass = 0; pass < 2; ++pass) {
    ForEachPresent(c, [&](int source) -> Revocation {
      const ControlMessage& control_message = c.control_message_from(source);
      const int stage = control_message.chunks.through(last);
      const bool local = c.view.is_local(source);
      const bool here = local || control_message.relay == c.rank();
      // A relay outside this node is skipped here, and ReadControlMessages() reports it as corrupt.
      if (stage == 0 || here != (pass == 0) || !c.view.is_local(control_message.relay)) return {};
      const Revocation given_up =
          AwaitSource(c.team, c.port, c.view, c.command.lane, Signal::kNodeBatch, source,
                      here ? source : control_message.relay, c.at_stage(stage));
      if (!given_up && here && !local && !c.masks()) {
        StoreRelease(c.relay_lane(c.rank()).landed[source], c.at_stage(stage));
      }
      return given_up;
    });
  }
}

/// Whether the node batch that a control message announces lies within a slot of this node.
template <class Context>
EXPERTD_HD bool NodeBatchIsInBounds(const Context& c, const ControlMessage& control_message) {
  bool sound = c.view.is_local(control_message.relay);
  EXPERTD_ROLLED
  for (int chunk = 0; chunk < kMaxChunks; ++chunk)
    sound &= control_message.chunks.end(chunk) >= control_message.chunks.begin(chunk);
  const int entries = control_message.chunks.end(kMaxChunks - 1);
  return sound && entries <= control_message.header.extent.tokens &&
         control_message.header.extent.tokens <= c.geometry.round_tokens;
}

/// Checks each control message, with sound(extent) for the operation's own checks, and fills
/// block.sources. Returns, alike for the whole grid, whether the step can go on.
template <class Context, class Sound>
EXPERTD_HD bool ReadControlMessages(Context& c, Sound sound) {
  bool bad = false;
  int unsound = -1;
  ForEach(c.team, c.ranks(), [&](int source) {
    c.block.sources[source] = {};
    if (c.lacks(source)) return;
    const ControlMessage& control_message = c.control_message_from(source);
    const Extent& extent = control_message.header.extent;
    if (control_message.header.step != Stamp(c)) {
      unsound = source;
    } else if (const Fault fault = FaultInHeader(c, source, control_message.header)) {
      // A receive half that differs from its own send half would fail a step that its peers go on
      // with. Only a dispatch's wish for weights may do that, as FreeSlots() allows.
      const bool alone = source == c.rank() && fault.cause == Cause::kMismatch &&
                         static_cast<Field>(fault.subject) != Field::kWeights;
      alone ? FailCorrupt(c, source) : c.Fail(fault);
      bad = true;
    } else if (!NodeBatchIsInBounds(c, control_message) || !sound(extent)) {
      unsound = source;
    }
    c.block.sources[source] = {extent.batch_tokens,
                               extent.batch_entries,
                               extent.rounds,
                               static_cast<int16_t>(control_message.relay),
                               true,
                               extent.summed == 0};
  });
  if (!EXPERTD_RARELY(c.team.SyncAny(bad || unsound >= 0))) return true;
  if (!c.team.SyncAny(bad) && unsound >= 0) FailCorrupt(c, unsound);
  return false;
}

/// The leader raises a later `stage` of its control message at the node's ranks.
template <class Context>
EXPERTD_HD void TellNode(Context& c, int stage) {
  ForEachPresent(c, [&](int rank) {
    const bool tells = c.view.is_local(rank) && !LoadRevocation(c.view);
    return tells ? RaiseStage(c, Signal::kControlMessage, rank, stage) : Revocation{};
  });
}

/// TellNode(), and a wait until the node's ranks have done the same.
template <class Context>
EXPERTD_HD void MeetNode(Context& c, int stage) {
  TellNode(c, stage);
  ForEachPresent(c, [&](int rank) {
    return c.view.is_local(rank) ? AwaitStage(c, Signal::kControlMessage, rank, stage)
                                 : Revocation{};
  });
}

/// Ends a step. The next one stages its puts in this step's slots, so nobody may still read those.
/// The rank's own blocks matter if the operation `goes_on` to another round. Its neighbours pull
/// from the slots in a dispatch, even if this rank alone has failed it. A combine's pulls have
/// ended at its last meeting.
template <class Context>
EXPERTD_HD void FreeSlots(Context& c, bool arrived, bool goes_on) {
  const bool has_neighbours = !c.masks() && c.view.locals() > 1;
  const bool pulled = has_neighbours && c.op() == Op::kDispatch;
  if (arrived && (pulled || goes_on)) GridArrive(c);
  if (pulled) MeetNode(c, kSlotsFreeStage);
  // The step may have failed because a neighbour dispatches.
  if (!pulled && has_neighbours && !arrived) TellNode(c, kSlotsFreeStage);
  if (arrived && goes_on) GridRelease(c);
}

/// Starts a step's receive half: waits for all control messages and each node batch's first chunk.
/// Under the policy `mask` it waits for every chunk, since a source counts wholly or not at all. So
/// it does in a combine, whose node batch is one put, and whose first chunk may be empty.
template <class Context, class Sound>
EXPERTD_HD bool OpenStep(Context& c, Sound sound) {
  ForEachPresent(c, [&](int source) {
    return AwaitStage(c, Signal::kControlMessage, source, kControlMessageStage);
  });
  AwaitNodeBatches(c, c.masks() || c.op() == Op::kCombine ? kMaxChunks - 1 : 0);
  ReportMissing(c);
  if (!GridRelease(c)) return false;
  if (ReadControlMessages(c, sound)) return true;
  // Await the failed step's remaining puts, or they could land on top of a later step's.
  if (!c.masks()) AwaitNodeBatches(c, kMaxChunks - 1);
  EXPERTD_ROLLED
  for (int source = c.view.first_local(); c.view.is_local(source); ++source) {
    if (c.lacks(source) || !c.view.layout.has_inboxes()) continue;
    const Where where = c.control_message_from(source).header.extent.where;
    if (where == Where::kInbox) ClearMarkedRows(c, source);
  }
  return false;
}

/// Sets block.begins and block.round_starts, for ForEachEntry(), to the entries of the chunks
/// `first` to `last` of each wanted(source). Returns whether any node batch has a later chunk.
template <class Context, class Wanted>
EXPERTD_HD bool FindChunk(Context& c, int first, int last, Wanted wanted) {
  bool more = false;
  c.team.Sync();
  ForEach(c.team, c.ranks(), [&](int source) {
    c.block.begins[source] = c.block.ends[source] = 0;
    if (!c.block.sources[source].present) return;
    const ChunkEnds& chunks = c.control_message_from(source).chunks;
    more |= chunks.end(last) != chunks.end(kMaxChunks - 1);
    if (!wanted(source)) return;
    c.block.begins[source] = chunks.begin(first);
    c.block.ends[source] = chunks.end(last);
  });
  more = c.team.SyncAny(more);
  PrefixOverRanks(c, c.block.round_starts,
                  [&](int source) { return c.block.ends[source] - c.block.begins[source]; });
  c.team.Sync();
  return more;
}

/// Reads an entry's routing into the warp's state: the token, and for each id the global expert,
/// its rank or -1, the weight, and in `rows` its Visit::entry. Returns the ids that name this rank.
template <class Context>
EXPERTD_HD uint32_t LoadVisits(Context& c, int source, std::byte* entry) {
  WarpState& warp = c.warp();
  ForEachId(c, [&](int k) {
    const Visit visit = c.visits_of(entry)[k];
    int rank =
        InRange(visit.expert, c.shape().experts) ? c.geometry.experts.rank_of(visit.expert) : -1;
    if (rank < 0 ? visit.expert != -1 : !c.view.is_local(rank)) {
      FailCorrupt(c, source);
      rank = -1;
    }
    if (k == 0) warp.token = c.tag_of(entry)->token;
    warp.experts[k] = visit.expert;
    warp.ranks[k] = rank;
    warp.rows[k] = visit.entry;
    warp.weights[k] = visit.weight;
  });
  return c.team.IdsWhere(c.shape().topk, [&](int k) { return warp.ranks[k] == c.rank(); });
}

/// The loaded entry's number among all that this rank receives, or -1 if it is out of range. `own`
/// is what LoadVisits() returned.
template <class Context>
EXPERTD_HD int OwnEntry(Context& c, int source, uint32_t own) {
  const int index = c.warp().rows[LowestBit(own)];
  const int first = c.block.starts[source];
  c.team.SyncWarp();
  return InRange(index, c.block.starts[source + 1] - first) ? first + index : -1;
}

}  // namespace expertd
