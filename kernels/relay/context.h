// The high-throughput protocol of groups that span nodes: what its threads share.
//
// In each step a rank sends every rank a *control message*: a header, and in a dispatch the totals
// of the reader's experts. The message's signal is also the credit for the step before. The rank's
// tokens go to each node once, as a *node batch* of packed entries, into its slot at one *relay*
// rank there. A batch goes in chunks, each followed by a signal. On its own node a rank is its own
// relay.
//
// Under the policy `mask` no rank's rows may depend on a third rank, which could be lost. Every
// rank then counts as a node: it gets a node batch of its own, and is its own relay.
#pragma once

#include "kernels/protocol/block.h"
#include "kernels/protocol/mail.h"

namespace expertd {

/// 40 microseconds at 400 Gb/s. The grid barriers for one chunk of a combine take about 20.
constexpr uint64_t kGpuChunkBytes = 2 << 20;

/// What a block keeps of a source's control message. All zeros for a missing source.
struct Source {
  int32_t batch_tokens;
  int32_t batch_entries;
  int32_t rounds;
  int16_t relay;
  bool present;
  /// Combine: its rows have come with the control message.
  bool direct;
};

/// Where each id of the token that a warp sums stands among the others.
struct TermOrder {
  /// Its node, or -1 if it has no row.
  int32_t nodes[kMaxTopk];
  /// The rank whose slot has its row, or -1 if there is none.
  int32_t senders[kMaxTopk];
  /// A bit for each id of its node.
  uint32_t same_node[kMaxTopk];
};

struct RelayBlock : BlockStateFor<kMaxRanks, Source> {
  TermOrder orders[kMaxWarps];
};

template <class Team, class Port>
struct RelayContext : ThreadContext<Team, RelayBlock> {
  using Base = ThreadContext<Team, RelayBlock>;
  using Base::block;
  using Base::command;
  using Base::rank;
  using Base::state;
  using Base::team;
  using Base::view;

  Port& port;
  /// Whether a wait has been given up, here or anywhere. It is the same throughout a block.
  bool broken = false;

  /// A combine plans by its handle too.
  EXPERTD_HD bool reuses_handle() const {
    return Base::op() == Op::kCombine || Base::reuses_handle();
  }
  EXPERTD_HD bool leads() const { return team.block() == 0; }
  EXPERTD_HD RelayLane& relay_lane(int of) const { return view.control(of).relay[command.lane]; }

  EXPERTD_HD int nodes() const { return Base::masks() ? view.ranks() : view.layout.nodes; }
  EXPERTD_HD int node_of(int other) const {
    if (Base::masks()) return other;
    return Min<int>(Max<int>(table().of[other], 0), nodes() - 1);
  }
  EXPERTD_HD int first_rank(int node) const {
    if (Base::masks()) return node;
    return node == 0 ? 0 : node == nodes() ? view.ranks() : table().first[node];
  }

  EXPERTD_HD Mailbox mailbox(int peer) const {
    return {peer, Base::slot_offset(rank()),
            view.layout.staging_offset(command.lane, state.step, peer)};
  }
  /// This rank's slot at `peer`, or where it waits to be shipped there.
  EXPERTD_HD std::byte* slot_to(int peer) const { return mailbox(peer).address(view); }
  EXPERTD_HD ControlMessage& control_message_to(int peer) const {
    return *At<ControlMessage>(slot_to(peer), 0);
  }
  EXPERTD_HD const ControlMessage& control_message_from(int source) const {
    return *At<ControlMessage>(Base::slot_from(source), 0);
  }
  EXPERTD_HD ChunkEnds& announced(int reader) const { return relay_lane(rank()).announced[reader]; }
  /// The rank of `node` that gets this rank's node batch: the one on the same rail.
  EXPERTD_HD int relay_on(int node) const {
    const int first = first_rank(node);
    return first + (rank() - view.first_local()) % (first_rank(node + 1) - first);
  }

  /// A combine's node batch has only routing.
  EXPERTD_HD uint64_t entry_bytes() const {
    return Base::geometry.slot.token_bytes(Base::op() == Op::kCombine ? 0 : 1);
  }
  /// An entry's offset in its slot. An entry is the row, scales, tag and visits, in that order.
  EXPERTD_HD uint64_t entry_offset(int index) const {
    return Base::geometry.slot.records + index * entry_bytes();
  }
  EXPERTD_HD PackedTag* tag_of(std::byte* entry) const {
    return At<PackedTag>(entry, entry_bytes() - Base::geometry.slot.record_bytes);
  }
  EXPERTD_HD Visit* visits_of(std::byte* entry) const {
    return reinterpret_cast<Visit*>(tag_of(entry) + 1);
  }
  EXPERTD_HD std::byte* entry_from(int source, int index) const {
    return view.window(block.sources[source].relay) + Base::slot_offset(source) +
           entry_offset(index);
  }
  /// [tokens of the round][topk]: for each valid id, its token's entry in the batch for its node.
  /// A rank stages nothing for itself, so that place is free for this.
  EXPERTD_HD int32_t* places() const {
    return At<int32_t>(view.window(rank()), mailbox(rank()).staged);
  }

  EXPERTD_HD uint64_t at_stage(int stage) const { return SignalAt(state.step, stage); }

 private:
  EXPERTD_HD const NodeTable& table() const { return view.control(rank()).nodes; }
};

/// How a round's tokens are cut into chunks.
struct Chunks {
  int tokens;
  int each;

  /// `fewest_bytes` is what a chunk must put on the network, over all `node_batches`.
  EXPERTD_HD static Chunks For(int tokens, uint64_t row_bytes, int node_batches,
                               uint64_t fewest_bytes) {
    const auto fewest = CeilDiv<uint32_t>(fewest_bytes, row_bytes * node_batches);
    return {tokens, Max(CeilDiv(tokens, int{kMaxChunks}), static_cast<int>(fewest))};
  }
  /// No tokens make one empty chunk.
  EXPERTD_HD int count() const { return Max(CeilDiv(tokens, each), 1); }
  EXPERTD_HD int first(int chunk) const { return Min(chunk * each, tokens); }
  EXPERTD_HD int size(int chunk) const { return first(chunk + 1) - first(chunk); }
};

/// Each chunk costs grid barriers at both ends, so it must be large enough to take longer on the
/// network than they do.
template <class Context>
EXPERTD_HD Chunks ChunksOf(const Context& c, int tokens, uint64_t row_bytes) {
  return Chunks::For(tokens, row_bytes, Min(c.nodes() - 1, c.shape().topk), c.team.ChunkBytes());
}

}  // namespace expertd
