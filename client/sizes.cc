#include "client/sizes.h"

#include <algorithm>
#include <ranges>

#include "client/arguments.h"
#include "client/commands.h"
#include "kernels/abi/geometry.h"
#include "kernels/host/commands.h"

namespace expertd::client {
namespace {

static_assert(kMaxExperts == EXPERTD_MAX_EXPERTS);

void DescribeScales(const Shape& shape, ScaleLayout layout, expertd_sizes& sizes) {
  int64_t words = ScaleWords(shape);
  if (words == 0) return;
  int32_t& dims = sizes.scale_dims;
  const auto add = [&](int64_t extent) { sizes.scale_shape[dims++] = extent; };
  if (shape.layout == Layout::kExpert) add(sizes.local_experts);
  if (layout == ScaleLayout::kUe8m0) words = CeilDiv<int64_t>(words, 4);
  if (layout == ScaleLayout::kTiled) {
    for (const int64_t extent : {int64_t{CeilDiv(sizes.rows, kTileRows)}, words}) add(extent);
    for (const int64_t extent : {32, kTileRows / 32}) add(extent);
  } else {
    for (const int64_t extent : {int64_t{sizes.rows}, words}) add(extent);
  }
  int64_t stride = 1;
  for (int dim = dims - 1; dim >= 0; stride *= sizes.scale_shape[dim--]) {
    sizes.scale_strides[dim] = stride;
  }
  if (layout == ScaleLayout::kByColumn || layout == ScaleLayout::kUe8m0) {
    sizes.scale_strides[dims - 2] = 1;
    sizes.scale_strides[dims - 1] = sizes.rows;
  }
}

/// The smallest slot whose inbox holds `packets`, or holds as many packets as any inbox can.
uint64_t SlotForPackets(uint64_t packets, int ranks) {
  const auto room = [ranks](uint64_t slot) { return WindowLayout{ranks, slot}.packet_bytes(); };
  const uint64_t wanted = Min<uint64_t>(packets * sizeof(Unit), room(kMaxSlotBytes));
  return *std::ranges::lower_bound(std::views::iota(uint64_t{0}, kMaxSlotBytes), wanted, {}, room);
}

}  // namespace

absl::StatusOr<expertd_sizes> SizesOf(const expertd_dispatch_args& args, int rank, int ranks) {
  const Shape shape = ToShape(args.shape);
  const auto scale_layout = ReadEnum<int32_t>(args.scale_layout);
  EXPERTD_RETURN_IF_ERROR(HandleBytesFor(shape, ranks, args.tokens, args.capacity).status());
  EXPERTD_RETURN_IF_ERROR(CheckRange("rank", rank, 0, ranks - 1));
  EXPERTD_RETURN_IF_ERROR(CheckRange("scale_layout", scale_layout, 0, EXPERTD_SCALES_TILED));
  const ExpertMap experts = ExpertMap::For(shape.experts, ranks);
  const HandleLayout handle = HandleLayout::For(shape, ranks, args.tokens, args.capacity);
  expertd_sizes sizes{
      .size = sizeof sizes,
      .first_expert = experts.first(rank),
      .local_experts = experts.count(rank),
      .rows = shape.layout == Layout::kExpert ? ranks * shape.max_tokens : args.capacity,
      .row_bytes = RowBytes(shape),
      .handle_bytes = handle.bytes,
      .handle_starts = HandleLayout::kStarts,
      .handle_sent = handle.sent,
      .handle_received = handle.received,
      .handle_entry_bytes =
          shape.layout == Layout::kToken ? sizeof(int32_t) : shape.topk * sizeof(Received)};
  DescribeScales(shape, static_cast<ScaleLayout>(scale_layout), sizes);
  return sizes;
}

absl::StatusOr<uint64_t> PackedSlotBytes(Shape shape, int ranks, bool rounds_once) {
  shape.layout = Layout::kToken;
  EXPERTD_ASSIGN_OR_RETURN(uint64_t slot, SlotBytesFor(shape, ranks));
  // A combine that rounds once needs room for unsummed rows, and a small one is faster with it.
  const int unsummed = rounds_once ? shape.max_tokens : Min(shape.max_tokens, kMaxUnsummedTokens);
  const uint64_t row = SlotLayout::ForCombine(shape).row_stride + 2 * kRowAlignment;
  slot = Max(slot, (static_cast<uint64_t>(unsummed) * shape.topk + 1) * row);
  if (shape.max_tokens <= kMaxLowLatencyPackedTokens) {
    // Beside its header an inbox has a packet for each local expert, and two for each id.
    const int packets = 4 * InboxLayout::kHeaderPackets + CeilDiv(shape.experts, ranks) +
                        2 * shape.max_tokens * shape.topk;
    slot = Max(slot, SlotForPackets(packets, ranks));
  }
  return AlignUp(slot, kSlotAlignment);
}

absl::StatusOr<uint64_t> WindowBytes(const expertd_join_options& options, int nodes) {
  EXPERTD_ASSIGN_OR_RETURN(WindowLayout layout,
                           MakeWindowLayout(options.ranks, options.slot_bytes, options.heap_bytes));
  EXPERTD_RETURN_IF_ERROR(AddPipes(layout, options.pipe_bytes, options.pipe_depth));
  EXPERTD_RETURN_IF_ERROR(CheckRange("nodes", nodes, 1, kMaxRanks));
  layout.nodes = nodes;
  layout.high_throughput_only = options.high_throughput_only != 0;
  return layout.bytes();
}

}  // namespace expertd::client
