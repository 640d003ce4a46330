#include "kernels/host/commands.h"

#include <algorithm>
#include <atomic>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "base/futex.h"
#include "kernels/abi/atomics.h"
#include "kernels/abi/check.h"
#include "kernels/abi/ringing.h"
#include "kernels/host/failures.h"

namespace expertd {
namespace {

absl::Status CheckRanks(int ranks) {
  if (ranks < 1 || ranks > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrCat("ranks is ", ranks, "; a group has 1 to ", kMaxRanks));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCommand(const View& view, const Command& command) {
  Fault fault = CheckFields(command);
  if (!fault && (HasShape(command.op) || IsPipe(command.op))) {
    const Geometry geometry = GeometryIfAny(view, command);
    fault = CheckRoom(view, command, geometry);
    for (int i = 0; i < kBuffers && !fault; ++i) {
      const auto buffer = static_cast<Buffer>(i);
      fault = CheckBuffer(NeedOf(view, command, geometry, buffer), buffer, command.buffers[i]);
    }
  }
  return fault ? RefusalStatus(command.op, fault) : absl::OkStatus();
}

absl::Status ResolveCommand(const View& view, std::span<const Region> regions, Command& command) {
  const Geometry geometry = GeometryIfAny(view, command);
  const Command referenced = command;
  for (int i = 0; i < kBuffers; ++i) {
    const auto buffer = static_cast<Buffer>(i);
    const Fault fault = ResolveBuffer(NeedOf(view, referenced, geometry, buffer), buffer,
                                      RegionOf(command.buffers[i], regions.data(), regions.size()),
                                      command.buffers[i]);
    if (fault) return RefusalStatus(command.op, fault);
  }
  return absl::OkStatus();
}

Ringing RingingOf(const View& view, const Command& referenced, const Command& addressed) {
  const Geometry geometry = GeometryIfAny(view, referenced);
  Ringing ringing{referenced, referenced.lane, ProtocolOf(geometry)};
  for (int i = 0; i < kBuffers; ++i) {
    ringing.addresses[i] = referenced.buffers[i] == 0 ? 0 : addressed.buffers[i];
  }
  const Shape& shape = referenced.shape;
  ringing.fingerprint =
      1 | absl::HashOf(referenced.op, shape.layout, shape.format, shape.hidden, shape.experts,
                       shape.topk, shape.max_tokens, referenced.tokens, referenced.capacity,
                       absl::MakeConstSpan(ringing.addresses).subspan(kBias0));
  return ringing;
}

void NoteRinging(Board& board, const Ringing& ringing) {
  const uint64_t bit = DoorbellBit(ringing.lane, ringing.protocol);
  if ((LoadRelaxed(board.doorbells_used) & bit) != 0) return;
  std::atomic_ref(board.doorbells_used).fetch_or(bit);
  WakeSleepers(board.doorbells_used);
}

uint64_t BytesOfBuffer(const View& view, const Command& command, Buffer buffer) {
  return NeedOf(view, command, GeometryIfAny(view, command), buffer).bytes;
}

absl::StatusOr<uint64_t> SlotBytesFor(const Shape& shape, int ranks) {
  EXPERTD_RETURN_IF_ERROR(CheckRanks(ranks));
  if (const Fault fault = CheckShape(shape)) return RefusalStatus(Op::kDispatch, fault);
  const int tokens = std::max(shape.max_tokens, 1);
  // Size for a group that spans nodes, which needs slightly more, so that the caller need not know
  // the topology.
  const View view{.layout = {.ranks = ranks, .slot_bytes = kMinSlotBytes, .nodes = 2}};
  uint64_t bytes = kMinSlotBytes;
  for (const Op op : {Op::kDispatch, Op::kCombine}) {
    const Command command{.op = op, .shape = shape};
    const Geometry g = Geometry::For(view, command);
    const InboxLayout inbox = InboxLayout::For(view, command, 0, g.row_bytes, g.scale_words);
    bytes = std::max({bytes, g.slot.bytes(tokens, g.unsummed_rows),
                      inbox.message_bytes(int64_t{tokens} * g.unsummed_rows)});
  }
  return AlignUp(bytes, kSlotAlignment);
}

absl::StatusOr<uint64_t> HandleBytesFor(const Shape& shape, int ranks, int tokens, int capacity) {
  EXPERTD_RETURN_IF_ERROR(CheckRanks(ranks));
  if (const Fault fault = CheckBatch(shape, tokens, capacity)) {
    return RefusalStatus(Op::kDispatch, fault);
  }
  return HandleLayout::For(shape, ranks, tokens, capacity).bytes;
}

absl::StatusOr<WindowLayout> MakeWindowLayout(int ranks, uint64_t slot_bytes, uint64_t heap_bytes) {
  constexpr uint64_t kDefaultBytesOfSlots = uint64_t{256} << 20;
  EXPERTD_RETURN_IF_ERROR(CheckRanks(ranks));
  if (slot_bytes == 0) {
    slot_bytes = kDefaultBytesOfSlots / kLanes / kDepth / ranks / kSlotAlignment * kSlotAlignment;
  }
  if (slot_bytes < kMinSlotBytes || slot_bytes > kMaxSlotBytes) {
    return absl::InvalidArgumentError(absl::StrCat("slot_bytes is ", slot_bytes, "; it must be ",
                                                   kMinSlotBytes, " to ", kMaxSlotBytes));
  }
  if (heap_bytes > kMaxHeapBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("heap_bytes is ", heap_bytes, "; the most is ", kMaxHeapBytes));
  }
  return WindowLayout{ranks, AlignUp(slot_bytes, kSlotAlignment),
                      AlignUp(heap_bytes, kHeapAlignment)};
}

absl::Status AddPipes(WindowLayout& layout, uint64_t bytes, int depth) {
  constexpr int kDefaultDepth = 2;
  if (bytes > kMaxPipeBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("pipe_bytes is ", bytes, "; the most is ", kMaxPipeBytes));
  }
  if (!UpTo(depth, kMaxPipeDepth)) {
    return absl::InvalidArgumentError(
        absl::StrCat("pipe_depth is ", depth, "; it must be 0 to ", kMaxPipeDepth));
  }
  layout.pipe_bytes = AlignUp(bytes, kSlotAlignment);
  layout.pipe_depth = bytes == 0 ? 0 : depth == 0 ? kDefaultDepth : depth;
  return absl::OkStatus();
}

}  // namespace expertd
