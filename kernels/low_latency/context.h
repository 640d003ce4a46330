// What the threads of a block share while they run a command by the low-latency protocol.
//
// run.h describes the protocol. It is written for a Team (protocol/block.h), but moves rows through
// registers and not by TMA. In place of the row movers, its Team offers
//
//   PerId<T>                           a value for each of a token's ids. [k] is for the visitor of
//                                      the id k, and Of(k) gives it to the whole warp.
//   ForIds(topk, visit)  OwnsId(k)     visit(k) for each id. A host thread visits every id, and a
//                                      store that must happen once is for the id's owner.
//   AllIds(topk, test)                 whether test(k) for every id. Host threads may differ.
//   IdsAlike(topk, values)             for each id, a bit for each id with the same value
//   Put(unit, value)  Get(unit)        StoreUnit() and LoadUnit(), which tests delay and reorder
//   FenceUnits()                       orders Put() and Get() at system scope
//   Load(from)  Store(to, value)       16 aligned bytes of the caller's memory
//   LoadOnceIf(wanted, from)           the same, or zeros, for bytes that nobody reads again
//   PrefetchOnce(from, bytes)          brings whole units of such bytes into L2
//   LoadToCast(row, unit, values)      the BF16 values that become one unit of FP8
//   CastUnit(loaded, pow2)             for a whole warp: their Cast
//   Eight                              FP32 sums of a unit's BF16 values: Add() and Rounded()
//   low_latency_memory()               the block's Shared
//   kQuickPolls                        how many polls come before a wait goes through Await()
//   port                               only in a group that spans nodes: see WithPort
//
// Instruction fetch is a large part of these kernels' time, and a jump over unused code costs as
// much as a load from L2. So each rare path is an EXPERTD_COLD function that takes little more than
// the Team, and finds the rest in Shared.
#pragma once

#include "kernels/protocol/dispatch.h"

namespace expertd::low_latency {

/// The team of a group that spans nodes. All other teams compile to no code for the network.
template <class Team, class Port>
struct WithPort : Team {
  Port port;
};

template <class Context>
constexpr bool kSpansNodes = requires(Context c) {
  c.team.port;
};

/// A source plans so many tokens at a time, with a bit for each.
constexpr int kTileWords = 4;
constexpr int kTileTokens = 32 * kTileWords;

/// The FP8 values of one unit. The first unit of a piece also has the piece's four scales.
struct Cast {
  Unit values;
  Unit scales;
};

/// The bits with which a source says how its rows come.
struct Form {
  /// In the inbox, where each unit shows that it has arrived. Otherwise in a slot, behind a flag.
  static constexpr uint32_t kMarked = 1;
  /// Dispatch: the rows are in the source's outbox, and readers pull them.
  static constexpr uint32_t kInOutbox = 2;
  /// Combine: one row for each token, and not one for each of its experts.
  static constexpr uint32_t kSummed = 4;
  /// The source sends rows. A source with a fault lacks this bit, and its Header says why.
  static constexpr uint32_t kPresent = 8;
  static constexpr int kBits = 4;
};

/// What a reader must know before it touches a source's rows: their Form, and a count. The count is
/// the source's tokens in a dispatch, and its entries from the reader in a combine.
struct Opening {
  static constexpr int kCountBits = 13;
  static constexpr int kBits = Form::kBits + kCountBits;
  static_assert(kMaxLowLatencyTokens < 1 << kCountBits);

  /// 0 for a source that the step goes without.
  uint32_t bits;

  /// The least value of a word of LaneControl::openings that belongs to `step`.
  EXPERTD_HD static uint64_t WordOf(uint64_t step) { return (step + 1) << kBits; }
  /// `word` is of the current step, or masked.
  EXPERTD_HD static Opening In(uint64_t word) {
    return {static_cast<uint32_t>(word) & BitsBelow(kBits)};
  }
  EXPERTD_HD static Opening For(uint32_t form, int count) { return {count << Form::kBits | form}; }

  EXPERTD_HD bool has(uint32_t form) const { return (bits & form) != 0; }
  EXPERTD_HD int count() const { return static_cast<int>(bits >> Form::kBits); }
};

/// The bits with which a block notes what the closing block must see to.
struct Trouble {
  /// A source has a fault, other arguments, or the other protocol.
  static constexpr uint32_t kDisagreed = 1;
  /// A source is gone, and the step must be received again without it.
  static constexpr uint32_t kDropped = 2;
  /// Rows have been read from a slot, which peers overwrite once they have masked this rank.
  static constexpr uint32_t kReadSlot = 4;
  /// Routing is out of range. LaneControl::unsound says whose.
  static constexpr uint32_t kUnsound = 8;
  static constexpr int kKinds = 4;
};

/// A row that a combine adds up.
struct alignas(16) Term {
  static constexpr uint16_t kIsMarked = 1;
  /// No later term of the token has the same row.
  static constexpr uint16_t kLastUse = 2;
  /// total += row. Without it, part = fma(weight, row, part).
  static constexpr uint16_t kAdds = 4;
  /// Afterwards total += bf16(part), and part = 0.
  static constexpr uint16_t kCloses = 8;
  /// Across nodes, what the flags above add to the total goes to the sum of a node first. Unless
  /// this flag says that more of that node follows, total += bf16(node), and node = 0.
  static constexpr uint16_t kStaysInNode = 16;

  Unit* row;
  float weight;
  uint16_t flags;
  int16_t source;
};

/// What a block knows of a source that has opened the step. All zeros for a missing source.
struct alignas(16) Source {
  Unit* rows;
  int32_t count;
  uint32_t form;

  EXPERTD_HD bool has(uint32_t bits) const { return (form & bits) != 0; }
};

/// A block's shared memory. An inline kernel is launched with only the first bytes() of it.
struct Shared {
  // Prepare() clears these.
  uint32_t fault_claimed;
  uint32_t trouble;
  /// 1 + a rank whose routing is out of range, or 0.
  int32_t unsound;
  /// The largest batch of any source.
  uint32_t largest_batch;
  /// A bit for each value of Field::kXWeights that sources have given, if this rank's own is -1.
  uint32_t answers;
  /// The complement of the index of the first id that is out of range, or 0.
  uint32_t first_bad;
  /// See CountStaged().
  uint32_t staged_warps;
  /// A bit for each owner of this node that a send half will not wait for.
  uint32_t late[CeilDiv(kMaxNodeRanks, 32)];

  uint64_t finished;
  /// Whether the closing block has seen that the rank is masked, or that its group is broken.
  uint32_t aborted;
  uint32_t revoked;
  const View* view;
  const Command* command;
  const Geometry* geometry;
  Fault fault;
  RecordStart record;
  Agreement agreement;
  Source sources[kMaxLowLatencyRanks];
  /// Combine: LaneControl::late, once it has come.
  Unit decision;
  /// Combine: the first entry of each owner.
  int32_t starts[kMaxLowLatencyRanks + 1];
  /// Combine across nodes: for each source, the node whose sum takes its part.
  uint8_t nodes[kMaxLowLatencyRanks];

  union alignas(16) {
    /// Dispatch: the tables of Tables. Across nodes, Packings lie behind those or behind `terms`.
    uint32_t words[(kTileWords + 5) * (kMaxExperts + 8) + 2 * kMaxNodeRanks];
    /// Combine: topk + kBiases for each warp.
    Term terms[kLowLatencyWarps * (kMaxTopk + kBiases)];
    /// A command that `starts`, rewritten as a plain send half if it does not go on to receive.
    Command send_half;
  };

  /// Where a dispatch keeps its tables in `words`. Each has a column for each of a rank's experts,
  /// and a last one for the rank itself.
  struct Tables {
    /// A planner's bitmap of a tile, which is first, and its counts before that tile.
    int running;
    /// Where experts are packed: each one's rows with their padding, and its first row.
    int padded;
    int firsts;
    /// For each source and one more, the rows of the sources before it.
    int before;
    int end;

    EXPERTD_HD static Tables For(const InboxLayout& inbox, int ranks) {
      const int columns = inbox.max_columns;
      return {kTileWords * columns, (kTileWords + 1) * columns, (kTileWords + 2) * columns,
              (kTileWords + 3) * columns, (kTileWords + 3) * columns + (ranks + 1) * inbox.columns};
    }
  };

  /// The units of `words` that come before any Packing.
  EXPERTD_HD static int own_units(Op op, int topk, const InboxLayout& inbox, int ranks) {
    return op == Op::kCombine ? kLowLatencyWarps * (topk + kBiases)
                              : CeilDiv(Tables::For(inbox, ranks).end, 4);
  }
  /// A combine has one for what it sends, and one for what it receives.
  EXPERTD_HD static int packings(Op op) { return op == Op::kCombine ? 2 : 1; }

  static size_t bytes(const View& view, const Command& command, const Geometry& geometry) {
    const int units = own_units(command.op, command.shape.topk, geometry.inbox, view.ranks()) +
                      packings(command.op) * view.ranks() * geometry.inbox.packing_units;
    return offsetof(Shared, words) + units * sizeof(Unit);
  }

  /// What any command of a group of so many ranks needs.
  static size_t max_bytes(int ranks, bool spans_nodes) {
    InboxLayout inbox{};
    inbox.columns = CeilDiv(kMaxExperts, ranks) + 1;
    inbox.max_columns = static_cast<int32_t>(AlignUp(inbox.columns, 8));
    const auto used = [&](Op op) {
      return own_units(op, kMaxTopk, inbox, ranks) * sizeof(Unit) +
             (spans_nodes ? packings(op) * kMaxLowLatencyIds / 8 : 0);
    };
    return offsetof(Shared, words) + Max(used(Op::kDispatch), used(Op::kCombine));
  }
};
static_assert(sizeof(Term) == sizeof(Unit));

template <class T>
EXPERTD_HD T* AtAddress(uint64_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return InGlobalMemory(reinterpret_cast<T*>(address));
}

/// Returns `address`, hidden from the compiler so that it is not recomputed at each use.
template <class T>
EXPERTD_HD T* Whole(T* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
#endif
  return address;
}

/// What a kernel runs. `known` and `masks` repeat `command` and `view`, but a specialised kernel
/// makes constants of them. They stay constants only while nothing takes their addresses, so cold
/// functions get `command` and `view`.
struct Call {
  const View& view;
  const Command& command;
  const Geometry& geometry;
  const Command& known = command;
  bool masks = view.layout.masks();
};

/// One thread's view of the command.
template <class Team>
struct Context : ThreadContext<Team, Shared> {
  using Base = ThreadContext<Team, Shared>;
  using Base::block;
  using Base::command;
  using Base::geometry;
  using Base::state;
  using Base::team;
  using Base::view;
  template <class T>
  using PerId = typename Team::template PerId<T>;
  using Eight = typename Team::Eight;

  bool policy_masks;
  /// Whether the lane has masked any rank before this command.
  bool has_masked;

  /// Loads the lane's state, which only the closing block changes, after all blocks have finished.
  EXPERTD_HD static Context For(Team& team, const Call& call, Shared& shared) {
    const LaneControl& lane = *AtAddress<LaneControl>(call.geometry.inbox.control);
    Context c{{team, call.view, call.known, call.geometry, shared, lane.state},
              call.masks,
              call.masks && lane.has_masked != 0};
    c.whole = &call.command;
    return c;
  }

  EXPERTD_HD bool masks() const { return policy_masks; }
  EXPERTD_HD static constexpr bool reuses_handle() { return false; }
  EXPERTD_HD bool starts() const { return command.starts != 0; }
  /// Whether the command may wait for peers before it has sent all.
  EXPERTD_HD bool fused() const { return Base::receives() && !starts(); }
  EXPERTD_HD bool is_remote(int other) const { return kSpansNodes<Base> && !view.is_local(other); }
  EXPERTD_HD int first_local() const { return kSpansNodes<Base> ? view.first_local() : 0; }
  EXPERTD_HD const InboxLayout& inbox() const { return geometry.inbox; }
  EXPERTD_HD LaneControl& control() const { return *AtAddress<LaneControl>(inbox().control); }
  EXPERTD_HD LaneControl& lane(uint32_t of) const {
    return *AtAddress<LaneControl>(inbox().first_control + of * view.window_bytes);
  }
  EXPERTD_HD uint32_t parity() const { return static_cast<uint32_t>(state.step) % kDepth; }
  EXPERTD_HD uint64_t& flag(int source) const { return control().flags[parity()][source]; }
  EXPERTD_HD uint64_t& opening(uint32_t source) const {
    return control().openings[parity()][source];
  }

  /// Whether this is the closing block, which checks the headers, writes what only one block may,
  /// and ends the command.
  EXPERTD_HD bool closes() const { return team.block() == team.blocks() - 1; }
  EXPERTD_HD int movers(int busy) const { return InboxLayout::Movers(team.blocks(), busy); }

  /// Whether the lane takes the command at all.
  EXPERTD_HD bool admitted() const {
    const auto awaits = static_cast<uint32_t>(state.awaits);
    return awaits == (Base::sends() ? Awaits::kAnything : Awaits::kReceiveHalf) &&
           !EXPERTD_RARELY(FollowsFailedCount(*this));
  }
  /// Whether the step goes without `source`, once its opening has been awaited.
  EXPERTD_HD bool lacks(int source) const {
    return EXPERTD_RARELY(masks()) && LoadRelaxed(opening(source)) >= kMaskedFlag;
  }
  /// Whether to send `reader` nothing. It is masked, and may still be reading an earlier step.
  EXPERTD_HD bool skips(int reader) const {
    return EXPERTD_RARELY(has_masked) && LoadRelaxed(flag(reader)) >= kMaskedFlag;
  }

  /// Whether `rows` rows go to an inbox as marked units. If an output overlaps the input, they go
  /// behind a flag instead, which also holds this rank's blocks back until all have read the input.
  EXPERTD_HD bool may_mark(int rows) const {
    return rows <= inbox().marked_rows && command.in_place == 0;
  }

  // For a rank of another node, a message stands in for the inbox. See across_nodes.h.

  EXPERTD_HD Unit* inbox_to(uint32_t reader) const {
    if (is_remote(reader)) return message_in_slot(1 - parity(), reader);
    return AtAddress<Unit>(inbox().to + parity() * inbox().parity_bytes +
                           reader * view.window_bytes);
  }
  EXPERTD_HD Unit* inbox_from(uint32_t source) const {
    if (is_remote(source)) return message_in_slot(parity(), source);
    return AtAddress<Unit>(inbox().from +
                           (parity() * inbox().parity_bytes + source * inbox().bytes));
  }
  EXPERTD_HD std::byte* slot_to(int reader) const {
    if (!is_remote(reader)) return Base::slot_to(reader);
    return reinterpret_cast<std::byte*>(inbox_to(reader)) - kHeaderBytes;
  }
  /// The first of the rows that this rank writes for `reader`.
  EXPERTD_HD Unit* rows_to(uint32_t reader, bool marked) const {
    if (is_remote(reader)) return inbox_to(reader) + inbox().message_rows();
    const uint64_t slot = inbox().to_slot + parity() * inbox().slot_parity_bytes;
    const uint64_t rows =
        inbox().to + parity() * inbox().parity_bytes + inbox().marked * sizeof(Unit);
    return AtAddress<Unit>((marked ? rows : slot) + reader * view.window_bytes);
  }
  /// The units from a marked unit of `source` to its twin in the slot.
  EXPERTD_HD int64_t to_twin(int source) const {
    return inbox().to_twin + (parity() * Base::ranks() + source) * inbox().twin_step;
  }

 private:
  EXPERTD_HD Unit* message_in_slot(uint32_t of_parity, uint32_t peer) const {
    return AtAddress<Unit>(inbox().from_slot + of_parity * inbox().slot_parity_bytes +
                           peer * view.layout.slot_bytes);
  }
};

/// The Context of a cold function.
template <class Team>
EXPERTD_HD Context<Team> ContextOf(Team& team) {
  Shared& shared = team.low_latency_memory();
  return Context<Team>::For(team, {*shared.view, *shared.command, *shared.geometry}, shared);
}

/// Polls came() for about as long as data in flight takes to arrive, and returns its last result.
template <class Team, class Came>
EXPERTD_HD bool PollBriefly(Team& team, Came came) {
  EXPERTD_ROLLED
  for (int polls = team.kQuickPolls; EXPERTD_RARELY(!came());) {
    if (--polls <= 0) return false;
  }
  return true;
}

/// Calls visit(lane) for each unit of a piece. On a GPU each warp lane takes one unit. A host
/// thread takes several, and does any warp-wide work in its first visit.
template <class Team, class Visit>
EXPERTD_HD void ForEachLane(Team& team, Visit visit) {
#ifdef __CUDA_ARCH__
  visit(team.lane_id());
#else
  for (int lane = team.lane_id(); lane < kPieceUnits; lane += team.warp_size()) visit(lane);
#endif
}

/// Calls visit(i) for each i below kCount, unrolled.
template <int kCount, class Visit>
EXPERTD_HD void Unrolled(Visit visit) {
  EXPERTD_UNROLL
  for (int i = 0; i < kCount; ++i) visit(i);
}

/// A warp's position in the spans of consecutive rows, which the warps of the first `blocks` blocks
/// share. The last warps go first, since the first warps have other tasks.
struct Turn {
  /// Beyond every batch.
  static constexpr int kNoRow = 1 << 30;

  int row;
  int span;
  int number;
  int stride;

  template <class Team>
  EXPERTD_HD static Turn First(Team& team, int blocks, const Spans& spans) {
    Turn turn =
        At((team.warps() - 1 - team.warp()) * blocks + team.block(), blocks * team.warps(), spans);
    if (team.block() >= blocks) turn.row = kNoRow;
    return turn;
  }
  EXPERTD_HD Turn Next(const Spans& spans) const { return At(number + stride, stride, spans); }

  /// The units of a span of the values.
  EXPERTD_HD int first(const Spans& spans) const { return span * spans.units; }
  EXPERTD_HD int end(const Spans& spans, int value_units) const {
    return Min(first(spans) + spans.units, value_units);
  }

 private:
  EXPERTD_HD static Turn At(int number, int stride, const Spans& spans) {
    const int row = spans.by_count.Into(number);
    return {row, number - row * spans.count, number, stride};
  }
};

}  // namespace expertd::low_latency
