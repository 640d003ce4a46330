// Where the low-latency protocol puts things. kernels/low_latency/ has the protocol.
#pragma once

#include "kernels/protocol/formats.h"
#include "kernels/protocol/window.h"

namespace expertd {

/// An inbox holds packets and then marked rows. The packets are a header, a dispatch's totals, and
/// tables with a packet for each id of each token. Sizes and places within it are in units.
///
/// A small operation's time goes into its instructions, so all that does not depend on the step is
/// worked out here, on the host.
struct InboxLayout {
  static constexpr int kHeaderPackets = 8;
  /// A warp moves this many units of a row at a time, one in each lane: a piece.
  static constexpr int kPieceUnits = 32;

  /// The inboxes or slots of the command's lane, in the steps of parity 0.
  struct Places {
    /// The address of the one that rank 0 writes here, and of the one that this rank writes there.
    uint64_t from;
    uint64_t to;
    /// Bytes to that of the next source, and to that of the other parity.
    uint64_t each;
    uint64_t parity;

    EXPERTD_HD static Places For(const View& view, uint64_t first, uint64_t each) {
      const uint64_t origin = reinterpret_cast<uint64_t>(view.windows) + first;
      return {origin + view.rank * view.window_bytes, origin + view.rank * each, each,
              view.ranks() * each};
    }
  };

  /// The address of the rank's own LaneControl.
  uint64_t control;
  Places inboxes;
  /// Behind their Headers.
  Places slots;

  /// Dispatch: each id's Choice. Combine: its weight.
  int32_t routing;
  /// Combine: the `x_weights` that come back.
  int32_t row_weights;
  int32_t packets_end;
  int32_t marked;
  /// How many rows the marked part holds.
  int32_t marked_rows;
  /// A row on its way is its values, and then its scales.
  int32_t value_units;
  int32_t scale_units;
  int32_t row_stride;
  int32_t local_experts;

  EXPERTD_HD static InboxLayout For(const View& view, const Command& command, int local_experts,
                                    int row_bytes, int scale_words) {
    constexpr int kUnitBytes = sizeof(Unit);
    constexpr int kLineUnits = 8;
    const WindowLayout& window = view.layout;
    const Shape& shape = command.shape;
    const int totals = CeilDiv(shape.experts, window.ranks) + 1;
    const int table = shape.max_tokens * shape.topk;
    InboxLayout inbox{};
    inbox.control = reinterpret_cast<uint64_t>(view.windows) + view.rank * view.window_bytes +
                    offsetof(Control, lanes) + command.lane * sizeof(LaneControl);
    inbox.inboxes = Places::For(view, window.inbox_offset(command.lane, 0, 0), window.inbox_bytes());
    inbox.slots =
        Places::For(view, window.slot_offset(command.lane, 0, 0) + kHeaderBytes, window.slot_bytes);
    inbox.routing = kHeaderPackets + CeilDiv(totals, kLineUnits) * kLineUnits;
    inbox.row_weights = inbox.routing + table;
    inbox.packets_end = inbox.row_weights + (shape.layout == Layout::kExpert ? 0 : table);
    inbox.marked = static_cast<int32_t>(window.packet_bytes() / kUnitBytes);
    inbox.value_units = CeilDiv(row_bytes, kUnitBytes);
    inbox.scale_units = CeilDiv(scale_words, 4);
    inbox.row_stride = CeilDiv(inbox.value_units + inbox.scale_units, kLineUnits) * kLineUnits;
    inbox.marked_rows = static_cast<int32_t>(window.marked_bytes() / kUnitBytes) / inbox.row_stride;
    inbox.local_experts = local_experts;
    return inbox;
  }

  /// Whether a slot holds so many rows, for a batch that the marked part does not.
  EXPERTD_HD bool slot_holds(const WindowLayout& window, int64_t rows) const {
    return kHeaderBytes + rows * row_stride * sizeof(Unit) <= window.slot_bytes;
  }
};

}  // namespace expertd
