// Where the low-latency protocol puts things. kernels/low_latency/ has the protocol.
#pragma once

#include "kernels/abi/formats.h"
#include "kernels/abi/window.h"

namespace expertd {

/// A piece is the units of a row that a warp moves with one instruction, one for each warp lane.
constexpr int kPieceUnits = 32;

/// A run is the pieces of a row that a warp has in flight at once. These are its lengths, by task.
struct RunPieces {
  static constexpr int kCast = 2;
  static constexpr int kCopy = 4;
  static constexpr int kDeliver = 4;
  static constexpr int kReturn = 4;
  /// kReturn for the token layout, which has only one row for an entry.
  static constexpr int kPush = 8;
  static constexpr int kSum = 2;
};

/// The warps of a block that runs the protocol on a GPU.
constexpr int kLowLatencyWarps = 16;

/// How a row is cut into spans, each moved by one warp. The spans of the row's values come first.
/// Any further spans, for its scales, are one piece each.
struct Spans {
  /// The units in each span of values: a whole number of runs.
  int32_t units;
  int32_t of_values;
  int32_t count;
  Divisor by_count;

  /// Aims for one span for each of the row's warps, and for at least kLeast if the row has so many
  /// runs. A warp plans once for a span, so long spans take fewer instructions, while short spans
  /// balance unequal rows better.
  EXPERTD_HD static Spans For(int value_units, int pieces, int more, int warps_for_row) {
    constexpr int kLeast = 7;
    const int runs = CeilDiv(value_units, pieces * kPieceUnits);
    const int units = CeilDiv(runs, Max(warps_for_row - more, kLeast)) * pieces * kPieceUnits;
    const int of_values = CeilDiv(value_units, units);
    return {units, of_values, of_values + more, Divisor::For(of_values + more)};
  }
};

/// An inbox holds packets and then marked rows. The packets are a header, a dispatch's totals, and
/// tables with a packet for each id of each token. Sizes and places within it are in units.
///
/// A rank of another node gets one *message* in its slot instead: a ControlMessage, the header, the
/// totals, and packed rows. Behind each row lie its token's packets, in place of the tables.
///
/// A small operation's time goes into its instructions, so all that does not depend on the step is
/// worked out here, on the host.
struct InboxLayout {
  static constexpr int kHeaderPackets = 8;

  /// The address of the rank's own LaneControl, and that of rank 0.
  uint64_t control;
  uint64_t first_control;
  /// At parity 0: rank 0's inbox in this window, and this rank's inbox in rank 0's window.
  uint64_t from;
  uint64_t to;
  /// The rows of this rank's slot in rank 0's window, and the bytes to the other parity's slot.
  uint64_t to_slot;
  uint64_t slot_parity_bytes;
  /// What follows the ControlMessage in rank 0's slot of this window.
  uint64_t from_slot;
  /// The distance in units from a marked unit of rank 0 to its twin (the same place in the slot),
  /// and how much that distance grows with each later inbox.
  int64_t to_twin;
  int64_t twin_step;
  /// The bytes from one source's inbox to the next one's, and to its own of the other parity.
  uint32_t bytes;
  uint32_t parity_bytes;

  /// Dispatch: each id's Choice. Combine: its weight.
  uint32_t routing;
  /// Combine: the `x_weights` that come back.
  uint32_t row_weights;
  uint32_t packets_end;
  uint32_t marked;
  /// The most rows that a source sends as marked units.
  int32_t marked_rows;
  /// A row on its way is its values, and then its scales.
  int32_t value_units;
  int32_t scale_units;
  uint32_t row_stride;
  Spans sent;
  Spans received;
  /// A dispatch's totals have a column for each of the rank's experts, and one for the rank.
  int32_t columns;
  Divisor by_columns;
  /// The most columns of any rank, rounded up to whole units.
  int32_t max_columns;
  /// Across nodes: the units that each rank has in a Packing.
  int32_t packing_units;

  EXPERTD_HD static InboxLayout For(const View& view, const Command& command, int local_experts,
                                    int row_bytes, int scale_words) {
    constexpr int kUnitBytes = sizeof(Unit);
    constexpr int kLineUnits = 8;
    const WindowLayout& window = view.layout;
    const Shape& shape = command.shape;
    const auto origin = reinterpret_cast<uint64_t>(view.windows);
    const int table = shape.max_tokens * shape.topk;
    InboxLayout inbox{};
    inbox.first_control = origin + offsetof(Control, lanes) + command.lane * sizeof(LaneControl);
    inbox.control = inbox.first_control + view.rank * view.window_bytes;
    inbox.from = origin + view.rank * view.window_bytes + window.inbox_offset(command.lane, 0, 0);
    inbox.to = origin + window.inbox_offset(command.lane, 0, view.rank);
    inbox.to_slot = origin + window.slot_offset(command.lane, 0, view.rank) + kHeaderBytes;
    inbox.slot_parity_bytes = window.ranks * window.slot_bytes;
    inbox.from_slot = origin + view.rank * view.window_bytes +
                      window.slot_offset(command.lane, 0, 0) + kHeaderBytes;
    inbox.bytes = static_cast<uint32_t>(window.inbox_bytes());
    inbox.parity_bytes = window.ranks * inbox.bytes;
    inbox.to_twin =
        static_cast<int64_t>(window.slot_offset(command.lane, 0, 0) + kHeaderBytes -
                             window.inbox_offset(command.lane, 0, 0) - window.packet_bytes()) /
        kUnitBytes;
    inbox.twin_step = static_cast<int64_t>(window.slot_bytes - inbox.bytes) / kUnitBytes;

    inbox.columns = local_experts + 1;
    inbox.by_columns = Divisor::For(inbox.columns);
    inbox.max_columns = CeilDiv(CeilDiv(shape.experts, window.ranks) + 1, kLineUnits) * kLineUnits;
    inbox.routing = kHeaderPackets + inbox.max_columns;
    inbox.row_weights = inbox.routing + table;
    inbox.packets_end = inbox.row_weights + (shape.layout == Layout::kExpert ? 0 : table);
    inbox.marked = static_cast<uint32_t>(window.packet_bytes() / kUnitBytes);

    inbox.value_units = CeilDiv(row_bytes, kUnitBytes);
    inbox.scale_units = CeilDiv(scale_words, 4);
    const bool combine = command.op == Op::kCombine;
    const bool has_packets = window.relayed() && (!combine || shape.layout != Layout::kExpert);
    const int row_units = inbox.row_packets() + (has_packets ? shape.topk : 0);
    inbox.row_stride = CeilDiv(row_units, kLineUnits) * kLineUnits;
    if (window.relayed()) {
      inbox.packing_units = CeilDiv(combine ? table : shape.max_tokens, 8 * kUnitBytes);
    }
    inbox.marked_rows = static_cast<int32_t>(window.marked_bytes() / kUnitBytes / inbox.row_stride);
    return inbox;
  }

  /// In a message: where the rows begin, and where a row's packets begin within the row.
  EXPERTD_HD uint32_t message_rows() const { return routing; }
  EXPERTD_HD int row_packets() const { return value_units + scale_units; }
  EXPERTD_HD uint64_t message_bytes(int64_t rows) const {
    return kHeaderBytes + (message_rows() + rows * row_stride) * sizeof(Unit);
  }

  /// Cuts rows into spans for a grid of `blocks`, assuming that peers have batches of this size.
  EXPERTD_HD void ShareOut(const Command& command, int ranks, int blocks) {
    const int tokens = Max(command.tokens, 1);
    const int scales = CeilDiv(scale_units, kPieceUnits);
    const auto warps = [&](int busy, int rows) {
      return Movers(blocks, busy) * kLowLatencyWarps / rows;
    };
    if (command.op == Op::kCombine) {
      const bool by_token = command.shape.layout == Layout::kToken;
      sent = Spans::For(value_units, by_token ? RunPieces::kPush : RunPieces::kReturn, 0,
                        warps(2, tokens * Min(ranks, command.shape.topk)));
      received = Spans::For(value_units, RunPieces::kSum, 0, warps(1, tokens));
      return;
    }
    const bool casts = CastsToFp8(command.shape.format);
    sent = Spans::For(value_units, casts ? RunPieces::kCast : RunPieces::kCopy, casts ? 0 : scales,
                      warps(ranks + 1, tokens));
    // The first span behind the values delivers the routing too.
    received =
        Spans::For(value_units, RunPieces::kDeliver, Max(scales, 1), warps(1, tokens * ranks));
  }

  /// How many blocks move rows. The `busy` blocks have other tasks, and a large grid spares them.
  EXPERTD_HD static int Movers(int blocks, int busy) {
    return blocks >= 6 * busy ? blocks - busy : blocks;
  }

  /// Whether a slot holds `rows` rows. A batch too large for the marked part goes through the slot.
  EXPERTD_HD bool slot_holds(const WindowLayout& window, int64_t rows) const {
    return kHeaderBytes + rows * row_stride * sizeof(Unit) <= window.slot_bytes;
  }
};

}  // namespace expertd
