// What the leader sends: control messages to every rank, and node batches to every node.
#pragma once

#include "kernels/protocol/publication.h"
#include "kernels/relay/grid_barrier.h"

namespace expertd {

/// A put of `bytes` at `offset`, from what is staged for `peer` to this rank's slot there.
template <class Context>
EXPERTD_HD Put PutToSlot(const Context& c, int peer, uint64_t offset, uint64_t bytes) {
  const Mailbox box = c.mailbox(peer);
  return {c.command.lane, peer, box.there + offset, box.staged + offset, bytes};
}

template <class Context>
EXPERTD_HD Revocation DeliverStage(Context& c, const Put& put, Signal kind, int stage) {
  return Deliver(c.team, c.port, c.view, put, kind, c.at_stage(stage));
}

template <class Context>
EXPERTD_HD Revocation RaiseStage(Context& c, Signal kind, int peer, int stage) {
  return DeliverStage(c, {c.command.lane, peer}, kind, stage);
}

/// Writes control messages that announce no node batch, each with extent(reader). All blocks may
/// call this, and the last one writes.
template <class Context, class ExtentFor>
EXPERTD_HD void WriteBareControlMessages(Context& c, const Fault& fault, ExtentFor extent) {
  if (c.team.block() != c.team.blocks() - 1) return;
  ForEach(c.team, c.ranks(), [&](int reader) {
    c.control_message_to(reader) = {{Stamp(c), AgreementOf(c), extent(reader), fault}};
    c.announced(reader) = {};
  });
}

template <class Context>
EXPERTD_HD Revocation PostControlMessage(Context& c, int reader, uint64_t bytes) {
  ControlMessage& control_message = c.control_message_to(reader);
  control_message.opening = 0;
  control_message.relay = c.relay_on(c.node_of(reader));
  return DeliverStage(c, PutToSlot(c, reader, 0, bytes), Signal::kControlMessage,
                      kControlMessageStage);
}

/// Sends the chunks from `first` to `last` to a relay, or tells a rank of this node of them.
template <class Context>
EXPERTD_HD Revocation PostChunks(Context& c, int reader, int first, int last) {
  if (!c.view.is_local(reader) && c.relay_on(c.node_of(reader)) != reader) return {};
  const ChunkEnds& chunks = c.announced(reader);
  const int entries = chunks.end(last) - chunks.begin(first);
  if (entries == 0) return {};
  const Put put =
      PutToSlot(c, reader, c.entry_offset(chunks.begin(first)), entries * c.entry_bytes());
  return DeliverStage(c, put, Signal::kNodeBatch, last + 1);
}

/// Sends the chunks from `first` to `last` of each node batch. With the first chunk, every rank
/// gets its control message: the first `control_message_bytes` of the slot. A GridArrive() comes
/// first, so the message's signal also says that the whole grid has finished the previous step.
template <class Context>
EXPERTD_HD void Post(Context& c, uint64_t control_message_bytes, int first = 0,
                     int last = kMaxChunks - 1) {
  SendToRanks<2>(c, [&](int kind, int reader) -> Revocation {
    if (kind != 0) return PostChunks(c, reader, first, last);
    return first == 0 ? PostControlMessage(c, reader, control_message_bytes) : Revocation{};
  });
  if (first != 0 || !c.leads() || c.team.thread() != 0) return;
  StoreRelaxed(c.view.board->lanes[c.command.lane].posted, PackProgress(c.op(), c.state.sequence));
}

}  // namespace expertd
