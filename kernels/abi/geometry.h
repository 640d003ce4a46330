// Every size and offset that follows from a command, for host and device alike.
#pragma once

#include "kernels/abi/inbox.h"
#include "kernels/abi/network_model.h"

namespace expertd {

/// An expert or expanded dispatch of up to this many tokens pushes rows to their readers, which
/// saves a dependent crossing of the link. A larger dispatch writes each row once, to its outbox.
constexpr int kMaxPushedTokens = 256;

/// Above this batch size, a combine in the expert or expanded layout fetches the owners' weights
/// and sums early. The fetch costs a crossing of the link, but sending fewer rows saves more.
constexpr int kMaxUnsummedTokens = 16;

/// The largest `max_tokens` of the low-latency protocol. The token and expanded layouts have the
/// lower limit: their large shapes are for prefill, which gains more from TMA and zero-copy.
constexpr int kMaxLowLatencyTokens = 4096;
constexpr int kMaxLowLatencyPackedTokens = 1024;
/// Across nodes, a block's shared memory limits that protocol's ranks, and their ids in all.
constexpr int kMaxLowLatencyRanks = 256;
constexpr int kMaxLowLatencyIds = 1 << 18;

constexpr uint64_t kRowAlignment = 128;

/// Consecutive experts on each rank. The first ranks have one more where they do not divide evenly.
struct ExpertMap {
  int32_t fewest;
  int32_t larger_ranks;
  Divisor by_fewest;
  Divisor by_most;

  EXPERTD_HD static ExpertMap For(int experts, int ranks) {
    const int fewest = experts / ranks;
    return {fewest, experts - fewest * ranks, Divisor::For(fewest), Divisor::For(fewest + 1)};
  }
  EXPERTD_HD int first(int rank) const { return rank * fewest + Min(rank, larger_ranks); }
  EXPERTD_HD int count(int rank) const { return fewest + (rank < larger_ranks ? 1 : 0); }

  EXPERTD_HD int rank_of(int expert) const {
    return expert < first(larger_ranks) ? by_most.Into(expert)
                                        : by_fewest.Into(expert - larger_ranks);
  }
  EXPERTD_HD Divisor by_count(int rank) const { return rank < larger_ranks ? by_most : by_fewest; }
};

/// Scale words that a dispatch delivers with each row.
EXPERTD_HD int ScaleWords(const Shape& shape) {
  if (shape.format == Format::kBf16) return 0;
  if (shape.format == Format::kBytes) return shape.scale_words;
  if (shape.format == Format::kFp8 && shape.scale_words != 0) return shape.scale_words;
  return CeilDiv(shape.hidden, shape.format == Format::kCastNvfp4 ? kFp4WordValues : kScaleBlock);
}

/// The size of a row that a dispatch delivers.
EXPERTD_HD int RowBytes(const Shape& shape) {
  if (shape.format == Format::kBf16) return 2 * shape.hidden;
  return shape.format == Format::kCastNvfp4 ? shape.hidden / 2 : shape.hidden;
}

/// Whether a dispatch takes rows of single bytes, and any scales with them.
EXPERTD_HD bool TakesBytes(Format format) {
  return format == Format::kFp8 || format == Format::kBytes;
}

/// A slot is a header, a table, records of a fixed size for each token, then scales, then rows.
struct SlotLayout {
  /// Dispatch: the table has each local expert's total, and a record is an entry. Combine: there is
  /// no table, a record is a token's weights, and the expanded layout returns `x_weights` as
  /// scales.
  uint64_t records;
  uint64_t record_bytes;
  uint64_t scale_bytes;
  uint64_t row_stride;

  EXPERTD_HD static SlotLayout ForDispatch(const Shape& shape, int ranks) {
    const uint64_t table = CeilDiv(shape.experts, ranks) * sizeof(uint32_t);
    return {kHeaderBytes + AlignUp(table, kRowAlignment), shape.topk * sizeof(Choice),
            ScaleWords(shape) * sizeof(float), AlignUp(RowBytes(shape), kRowAlignment)};
  }
  EXPERTD_HD static SlotLayout ForCombine(const Shape& shape) {
    const uint64_t weights = shape.topk * sizeof(float);
    return {kHeaderBytes, weights, shape.layout == Layout::kExpanded ? weights : 0,
            AlignUp(uint64_t{2} * shape.hidden, kRowAlignment)};
  }
  /// In a relayed group a record is a PackedTag and topk Visits. A dispatch keeps each token's row,
  /// scales and record together, and a combine has any `x_weights` behind each row.
  EXPERTD_HD static SlotLayout For(const Shape& shape, int ranks, bool combine, bool relayed) {
    constexpr uint64_t kSector = 32;
    SlotLayout slot = combine ? ForCombine(shape) : ForDispatch(shape, ranks);
    if (!relayed) return slot;
    const uint64_t routing = sizeof(PackedTag) + shape.topk * sizeof(Visit);
    slot.scale_bytes = combine ? 0 : AlignUp(slot.scale_bytes, 16);
    slot.record_bytes = AlignUp(slot.scale_bytes + routing, kSector) - slot.scale_bytes;
    if (combine && shape.layout != Layout::kExpert) {
      slot.row_stride += AlignUp(shape.topk * sizeof(float), kSector);
    }
    return slot;
  }

  EXPERTD_HD uint64_t scales(int tokens) const { return records + tokens * record_bytes; }
  EXPERTD_HD uint64_t rows(int tokens) const {
    return AlignUp(scales(tokens) + tokens * scale_bytes, kRowAlignment);
  }
  EXPERTD_HD uint64_t token_bytes(int rows_each) const {
    return record_bytes + scale_bytes + rows_each * row_stride;
  }
  EXPERTD_HD uint64_t bytes(int tokens, int rows_each) const {
    return records + kRowAlignment + tokens * token_bytes(rows_each);
  }
  /// The inverse of bytes().
  EXPERTD_HD int tokens_in(uint64_t slot_bytes, int rows_each) const {
    if (slot_bytes < bytes(0, 0)) return 0;
    return static_cast<int>(
        Min<uint64_t>((slot_bytes - bytes(0, 0)) / token_bytes(rows_each), kMaxTokens));
  }
};

/// The most rows that one rank has for one token in a combine that does not sum early.
EXPERTD_HD int UnsummedRows(const Shape& shape, int ranks) {
  if (shape.layout == Layout::kToken) return 1;
  return Min(shape.topk, CeilDiv(shape.experts, ranks));
}

struct Geometry {
  /// Whether the command takes the low-latency protocol, which alone uses `inbox`.
  bool low_latency;
  InboxLayout inbox;
  ExpertMap experts;
  Divisor by_topk;
  Divisor by_ranks;
  SlotLayout slot;
  HandleLayout handle;
  /// Bytes of one value, and between rows, in `x`.
  int32_t x_value_bytes;
  int32_t x_stride;
  int32_t x_scale_row_stride;
  int32_t x_scale_word_stride;
  /// Bytes of one value as it travels and is delivered, rounded up, and of a whole row.
  int32_t value_bytes;
  int32_t row_bytes;
  int32_t scale_words;
  /// The rows of the token or expanded layout, or of one expert in the expert layout.
  int32_t capacity;
  /// Entries that this rank can receive.
  int32_t entries;
  /// A dispatch packs its experts' rows to multiples of this, or does not pack them if it is 0.
  int32_t alignment;
  /// Rows of the whole layout.
  int64_t rows;
  int32_t unsummed_rows;
  /// Whether a whole batch of unsummed rows fits a slot.
  bool unsummed_fits;
  /// Where this rank puts the rows that it publishes to other ranks.
  Where where;
  int32_t round_tokens;

  /// `command` is a count, dispatch or combine whose fields are in range.
  EXPERTD_HD static Geometry For(const View& view, const Command& command) {
    const Shape& shape = command.shape;
    const bool combine = command.op == Op::kCombine;
    const int ranks = view.ranks();
    Geometry g{};
    g.experts = ExpertMap::For(shape.experts, ranks);
    g.by_topk = Divisor::For(shape.topk);
    g.by_ranks = Divisor::For(ranks);
    g.slot = SlotLayout::For(shape, ranks, combine, view.layout.relayed());
    g.handle = HandleLayout::For(shape, ranks, command.tokens, command.capacity);
    g.x_value_bytes = !combine && TakesBytes(shape.format) ? 1 : 2;
    g.value_bytes = combine || shape.format == Format::kBf16 ? 2 : 1;
    g.row_bytes = combine ? 2 * shape.hidden : RowBytes(shape);
    g.scale_words = combine ? 0 : ScaleWords(shape);
    const bool dense_scales = command.x_scales_row_stride == 0 && command.x_scales_word_stride == 0;
    g.x_stride = command.x_stride != 0 ? static_cast<int32_t>(command.x_stride)
                                       : shape.hidden * g.x_value_bytes;
    g.x_scale_row_stride =
        dense_scales ? g.scale_words : static_cast<int32_t>(command.x_scales_row_stride);
    g.x_scale_word_stride = dense_scales ? 1 : static_cast<int32_t>(command.x_scales_word_stride);
    const bool by_token = shape.layout == Layout::kToken;
    const bool by_expert = shape.layout == Layout::kExpert;
    g.capacity = by_expert ? ranks * shape.max_tokens : command.capacity;
    g.entries = HandleLayout::Entries(shape, ranks, command.capacity);
    g.rows = int64_t{g.capacity} * (by_expert ? g.experts.count(view.rank) : 1);
    const bool packs = by_token ? command.buffers[kExpertEnds] != 0 : !by_expert;
    g.alignment = packs && !combine ? Max(command.alignment, 1) : 0;
    g.unsummed_rows = combine ? UnsummedRows(shape, ranks) : 1;
    const int batch = shape.max_tokens != 0 ? shape.max_tokens : kMaxUnsummedTokens;
    g.unsummed_fits = g.slot.bytes(batch, g.unsummed_rows) <= view.layout.slot_bytes;
    g.where = combine || (!by_token && command.tokens <= kMaxPushedTokens) ? Where::kPushed
                                                                           : Where::kOutbox;
    g.round_tokens = g.slot.tokens_in(view.layout.slot_bytes, g.round_rows(command));
    g.low_latency = g.ChoosesLowLatency(view, command);
    return g;
  }

  /// Chooses between the low-latency and high-throughput protocols, only by arguments that all
  /// ranks must give alike. So ranks that choose differently always have a mismatch to report.
  EXPERTD_HD bool ChoosesLowLatency(const View& view, const Command& command) {
    const Shape& shape = command.shape;
    const WindowLayout& window = view.layout;
    const bool by_expert = shape.layout == Layout::kExpert;
    if (!window.has_inboxes() || command.op == Op::kCount || shape.max_tokens == 0 ||
        shape.max_tokens > (by_expert ? kMaxLowLatencyTokens : kMaxLowLatencyPackedTokens)) {
      return false;
    }
    const bool combine = command.op == Op::kCombine;
    if (!combine && (command.reuse_handle != 0 || shape.format == Format::kCastNvfp4)) return false;
    inbox = InboxLayout::For(view, command, experts.count(view.rank), row_bytes, scale_words);
    if (inbox.packets_end > inbox.marked || shape.max_tokens * shape.topk >= 1 << 16) return false;
    if (window.relayed()) return GoesDirect(window, command);
    // A combine needs room for unsummed rows whenever the high-throughput protocol could send them,
    // and always if it rounds once.
    const int rows = combine && unsummed_fits ? unsummed_rows : round_rows(command);
    return inbox.slot_holds(window, int64_t{shape.max_tokens} * rows) &&
           (unsummed_fits || rows == 1);
  }

  /// The rest of that choice, in a group that spans nodes. Callers of the expert layout state a
  /// large `max_tokens` and send any number. The others state about what they send.
  EXPERTD_HD bool GoesDirect(const WindowLayout& window, const Command& command) const {
    const int most = command.shape.max_tokens;
    const int fewest = command.shape.layout == Layout::kExpert ? 1 : CeilDiv(most, 2);
    return window.ranks <= kMaxLowLatencyRanks &&
           window.ranks * inbox.packing_units * 8 * sizeof(Unit) <= kMaxLowLatencyIds &&
           inbox.message_bytes(int64_t{most} * unsummed_rows) <= window.slot_bytes &&
           NetworkModel(window, command, inbox.row_stride * sizeof(Unit))
               .PrefersDirect(fewest, most);
  }

  /// The rows that a round needs for each of its tokens.
  EXPERTD_HD int round_rows(const Command& command) const {
    return command.sum == SumOrder::kRoundOnce ? unsummed_rows : 1;
  }

  /// Bytes from the start of `x` to the end of its last row, in dispatch.
  EXPERTD_HD uint64_t x_bytes(const Command& command) const {
    if (command.tokens == 0) return 0;
    return (command.tokens - uint64_t{1}) * x_stride +
           static_cast<uint64_t>(command.shape.hidden) * x_value_bytes;
  }
  EXPERTD_HD uint64_t x_scales_bytes(const Command& command) const {
    if (command.tokens == 0 || scale_words == 0) return 0;
    if (command.shape.format == Format::kCastNvfp4) return sizeof(float);
    return sizeof(float) * ((command.tokens - uint64_t{1}) * x_scale_row_stride +
                            (scale_words - uint64_t{1}) * x_scale_word_stride + 1);
  }

  EXPERTD_HD uint64_t out_scales_bytes(const View& view, const Command& command) const {
    if (command.scale_layout == ScaleLayout::kUe8m0) return rows * AlignUp(scale_words, 4);
    if (command.scale_layout != ScaleLayout::kTiled) return rows * scale_words * sizeof(float);
    const int patterns = command.shape.layout == Layout::kExpert ? experts.count(view.rank) : 1;
    return patterns * AlignUp(capacity, kTileRows) * scale_words * sizeof(float);
  }

  /// Adds what depends on the grid, and on the command's buffers, which are addresses.
  EXPERTD_HD void Finish(const View& view, const Command& command, int blocks) {
    low_latency ? inbox.ShareOut(command, view.ranks(), blocks) : LendIfInWindow(view, command);
  }

  /// Chooses zero-copy if the command allows it and its rows lie in the window's heap.
  EXPERTD_HD void LendIfInWindow(const View& view, const Command& command) {
    const bool reads_in_place =
        command.shape.layout == Layout::kToken ||
        (command.shape.layout == Layout::kExpanded && where == Where::kOutbox);
    if (!reads_in_place || command.phase != Phase::kBoth || view.layout.relayed()) return;
    // A masked rank could reuse its buffer while peers still read it.
    if (view.layout.masks()) return;
    if (command.in_place != 0) return;
    const auto in_heap = [&](Buffer buffer, uint64_t bytes) {
      const uint64_t offset = command.buffers[buffer] - reinterpret_cast<uint64_t>(view.heap());
      return offset <= view.layout.heap_bytes && bytes <= view.layout.heap_bytes - offset;
    };
    if (command.op == Op::kCombine) {
      if (in_heap(kX, static_cast<uint64_t>(rows) * x_stride)) where = Where::kZeroCopy;
    } else if (command.op == Op::kDispatch && x_value_bytes == value_bytes &&
               in_heap(kX, x_bytes(command)) &&
               (scale_words == 0 || in_heap(kXScales, x_scales_bytes(command)))) {
      where = Where::kZeroCopy;
      round_tokens = slot.tokens_in(view.layout.slot_bytes, 0);
    }
  }
};

EXPERTD_HD Protocol ProtocolOf(const Geometry& geometry) {
  return geometry.low_latency ? kLowLatency : kHighThroughput;
}

EXPERTD_HD bool HasShape(Op op) {
  return op == Op::kCount || op == Op::kDispatch || op == Op::kCombine;
}

EXPERTD_HD bool IsPipe(Op op) { return op == Op::kSend || op == Op::kReceive; }

/// `command` has fields that are in range.
EXPERTD_HD Geometry GeometryIfAny(const View& view, const Command& command) {
  return HasShape(command.op) ? Geometry::For(view, command) : Geometry{};
}

/// The geometry of a checked command whose buffers are addresses.
EXPERTD_HD Geometry GeometryToRun(const View& view, const Command& command, int blocks) {
  if (!HasShape(command.op)) return {};
  Geometry geometry = Geometry::For(view, command);
  geometry.Finish(view, command, blocks);
  return geometry;
}

}  // namespace expertd
