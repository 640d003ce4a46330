// What the threads of one block share while they run a command.
//
// The protocol is written for a Team: a grid of blocks, each of warps, each of threads. It offers
//
//   block() blocks() thread() threads() warp() warps() lane_id() warp_size()
//   Sync()  SyncAny(bool)  SyncWarp()      barriers; SyncAny returns the OR of all threads' values
//   Now()  Pause(waited_ns)                a clock in nanoseconds, and what to do between polls
//   IdsWhere(topk, test)                   for a whole warp: a bit for each id k with test(k)
//   IdsLike(topk, values, k)               for all ids at once: a bit for each with the value of k
//   OnOneLane(get)                         for a whole warp: get() on one warp lane, broadcast
//   Announce(word, value)                  RaiseRelease() of a peer's word; tests count the calls
//   Prefetch(address)                      a hint
//   NearsEnd()                             a hint that the command has no more waits for peers
//   ChunkBytes()                           in a relayed group: the fewest bytes worth a chunk
//   kChunkBytesOfWarp                      on one node: that minimum for each warp of a combine
//   plan_scratch()                         memory that may overlap the row movers' own
//
// and the row movers, which a whole warp calls together. Only they have a GPU and a CPU form:
//
//   CopyRow(warp, n, from, bytes, prepare, fetched)
//                                            copies to each warp.terms[0..n).row that is not null.
//                                            `prepare` fills those in while the row is on its way.
//   FetchRow(place, from, bytes, words)      starts a row and its scales on their way to one of
//                                            RowsAtOnce(bytes, words) places of the warp's own
//   AwaitFetched()  Fetched(place, from, bytes, words)     waits for all fetches; locates one row
//   CastRow(warp, n, from, values, pow2, scales_offset, prepare)
//                                            CopyRow() with an FP8 cast; scales go to
//                                            row + scales_offset
//   CastRowToFp4(warp, n, from, values, global, scales_offset, prepare)
//                                            CastRow() for NVFP4
//   ZeroRow(to, bytes, again)                clears a row; `again` if the warp's last move did too
//   GatherRows(warp, n, bytes, to, stride)   copies terms[i].row to `to + i * stride`
//   SumRows(warp, first, values)             adds up those columns of warp.sum, as each Fold says;
//                                            at most SumPiece(terms) at a time
//   PrefetchRow(row, bytes)                  a hint, from one thread
//   DrainRows()                              waits until this thread's stores of rows are complete
//   FenceRows()                              orders earlier accesses before later moves of rows
#pragma once

#include "kernels/abi/atomics.h"
#include "kernels/abi/geometry.h"
#include "kernels/protocol/fp8_scale.h"

namespace expertd {

constexpr int kMaxWarps = 16;
constexpr int kBiases = 2;
constexpr uint32_t kNanAsBf16OrFloat = 0x7fff7fff;

/// The bits of a weight that leaves its row out of a sum, whatever the row holds: those of -0.
constexpr uint32_t kLeftOut = 0x80000000;

EXPERTD_HD bool IsLeftOut(float weight) { return BitCast<uint32_t>(weight) == kLeftOut; }

/// How a term enters a sum.
enum class Fold : int16_t {
  /// total += row
  kAdd,
  /// part = fma(weight, row, part), unless IsLeftOut(weight).
  kOpen,
  /// As kOpen, then total += bf16(part), and part = 0.
  kClose,
  /// As kClose, but into the sum of a node: node += bf16(part). Only in relayed groups.
  kCloseInNode,
  /// As kCloseInNode, then total += bf16(node), and node = 0. Only in relayed groups.
  kCloseNode,
};

/// A row that a warp reads or writes.
struct alignas(16) Term {
  std::byte* row;
  float weight;
  Fold fold;
  /// The rank that the row comes from. In an early sum, the id whose weight it takes.
  int16_t origin;
};

/// A sum over a warp's terms. Any warp of the block may take pieces of it.
struct Sum {
  std::byte* to;
  int32_t terms;
  int32_t values;
  /// Whether the terms have only one rounding, at the end: all are kAdd, or they form one part.
  bool plain;
  /// How many of the values warps have claimed.
  uint32_t taken;
  /// In an early sum: where the token's weights arrive.
  const float* weights;
};

/// A row that a dispatch delivers, and its scales.
struct SourceRow {
  const std::byte* row;
  const uint32_t* scales;
  int32_t scale_word_stride;
};

constexpr int kMaxRowsInFlight = 4;

/// The token that a warp works on. The arrays are indexed by the token's ids.
struct WarpState {
  Term terms[kMaxTopk + kBiases];
  Sum sum;
  int32_t experts[kMaxTopk];
  int32_t ranks[kMaxTopk];
  int32_t rows[kMaxTopk];
  /// The ids that name the same rank, and the first id that names the same expert.
  uint32_t same_rank[kMaxTopk];
  int8_t first_alike[kMaxTopk];
  float weights[kMaxTopk];
  int32_t token;
  /// Dispatch: the entries that the warp has yet to deliver.
  struct {
    int32_t source;
    int32_t index;
  } waiting[kMaxRowsInFlight];
};

struct PlanScratch {
  static constexpr int kBitmapWords = kMaxExperts + 128;
  static constexpr int kTileIds = 16384;

  /// The rows so far for each of the destination's experts, then for each of its ranks if it is a
  /// node, and last for the whole destination.
  uint32_t running[kMaxExperts + kMaxNodeRanks + 1];
  /// One bit for each token of a tile and each thing counted, and the count before each word.
  uint32_t bitmap[kBitmapWords];
  uint32_t before[kBitmapWords];
  int16_t experts[kTileIds];
  /// The complement of the index of the first id that is out of range, or 0.
  uint32_t first_bad;
};

template <int kRanks, class Source>
struct BlockStateFor {
  WarpState warps[kMaxWarps];
  /// What each source has published in the current step.
  Source sources[kRanks];
  /// The first entry of each rank: in the whole batch, and in the work of the current round.
  int32_t starts[kRanks + 1];
  int32_t round_starts[kRanks + 1];
  /// Combine: each rank's entries in the current round.
  int32_t begins[kRanks];
  int32_t ends[kRanks];
  /// Dispatch: [source][local expert], the rows from that source and all earlier sources. Where
  /// experts are packed, the earlier experts' rows and padding are included.
  uint32_t counts[kMaxExperts + kRanks];
  uint32_t fault_claimed;
  Fault fault;
  uint64_t finished;
  RecordStart record;
};

using BlockState = BlockStateFor<kMaxNodeRanks, Extent>;

template <class Block>
EXPERTD_COLD void KeepFirstFault(Block& block, Fault fault) {
  if (BlockOr(block.fault_claimed, 1) == 0) block.fault = fault;
}

/// One thread's view of the command that it runs: the `Context` of the protocol's templates.
template <class Team, class Block = BlockState>
struct ThreadContext {
  Team& team;
  const View& view;
  const Command& command;
  const Geometry& geometry;
  Block& block;
  LaneState state;
  /// Names the dispatch whose handle this command reads, or 0. A bad handle has -1, which agrees
  /// with every name, so that its own fault is reported and not a mismatch with a peer.
  int32_t dispatch = 0;
  /// Whether this thread has called Fail().
  bool failed = false;
  /// Whether block.sources holds a publication of every rank.
  bool heard_all = false;
  /// Whether any of those publications may be zero-copy, and so need a credit.
  bool borrows = false;
  /// Where the addresses of the command's buffers are read from, each time that one is needed.
  const Command* whole = &command;

  template <class T = std::byte>
  EXPERTD_HD T* buffer(Buffer which) const {
    return InGlobalMemory(whole->buffer<T>(which));
  }
  EXPERTD_HD int rank() const { return view.rank; }
  EXPERTD_HD int ranks() const { return view.ranks(); }
  EXPERTD_HD const Shape& shape() const { return command.shape; }
  EXPERTD_HD bool by_token() const { return command.shape.layout == Layout::kToken; }
  EXPERTD_HD Op op() const { return command.op; }
  EXPERTD_HD Where where() const { return geometry.where; }
  EXPERTD_HD bool reuses_handle() const { return command.reuse_handle != 0; }
  EXPERTD_HD bool sends() const { return command.phase != Phase::kReceive; }
  EXPERTD_HD bool receives() const { return command.phase != Phase::kSend; }
  EXPERTD_HD bool masks() const { return view.layout.masks(); }
  /// Whether the current step goes without the rank `other`. Valid after the wait for its flag.
  EXPERTD_HD bool lacks(int other) const {
    return EXPERTD_RARELY(masks()) && LoadRelaxed(flag_from(other)) >= kMaskedFlag;
  }
  EXPERTD_HD WarpState& warp() const { return block.warps[team.warp()]; }
  EXPERTD_HD LaneControl& lane(int of) const { return view.control(of).lanes[command.lane]; }
  EXPERTD_HD const uint64_t& flag_from(int source) const {
    return lane(rank()).flags[state.step % kDepth][source];
  }

  EXPERTD_HD uint64_t slot_offset(int source) const {
    return view.layout.slot_offset(command.lane, state.step, source);
  }
  /// This rank's slot in the window of `reader`.
  EXPERTD_HD std::byte* slot_to(int reader) const {
    return view.window(reader) + slot_offset(rank());
  }
  EXPERTD_HD std::byte* slot_from(int source) const {
    return view.window(rank()) + slot_offset(source);
  }

  /// Ends the command in failure. The block keeps the first fault that any of its threads gives.
  EXPERTD_HD void Fail(const Fault& fault) {
    failed = true;
    KeepFirstFault(block, fault);
  }
};

template <class Context>
EXPERTD_HD bool IsExpanded(const Context& c) {
  return c.shape().layout == Layout::kExpanded;
}

template <class Context>
EXPERTD_HD bool ByExpert(const Context& c) {
  return c.shape().layout == Layout::kExpert;
}

template <class Context>
EXPERTD_HD bool CastsToFp4(const Context& c) {
  return c.shape().format == Format::kCastNvfp4;
}

/// The bytes of so many values of a dispatch, as they travel.
template <class Context>
EXPERTD_HD int BytesOfValues(const Context& c, int values) {
  return CastsToFp4(c) ? values / 2 : values * c.geometry.value_bytes;
}

template <class Context>
EXPERTD_HD SumOrder SumOrderOf(const Context& c) {
  return c.command.sum;
}

/// Whether a combine takes every row to its token's owner, and forms no parts.
template <class Context>
EXPERTD_HD bool RoundsOnce(const Context& c) {
  return SumOrderOf(c) == SumOrder::kRoundOnce && !c.by_token();
}

}  // namespace expertd
