#include "proto/convert.h"

#include <array>

#include "absl/strings/str_format.h"

namespace expertd {
namespace {

static_assert(static_cast<int>(Op::kPing) == v1::OPERATION_PING &&
              static_cast<int>(Op::kReceive) == v1::OPERATION_RECEIVE);
static_assert(ToWireEnum<v1::Policy>(Policy::kMask) == v1::POLICY_MASK);
static_assert(ToWireEnum<v1::Phase>(Phase::kReceive) == v1::PHASE_RECEIVE);
static_assert(ToWireEnum<v1::Layout>(Layout::kExpanded) == v1::LAYOUT_EXPANDED);
static_assert(ToWireEnum<v1::Format>(Format::kCastNvfp4) == v1::FORMAT_CAST_NVFP4);
static_assert(ToWireEnum<v1::ScaleLayout>(ScaleLayout::kTiled) == v1::SCALE_LAYOUT_TILED);
static_assert(ToWireEnum<v1::Padding>(Padding::kZeroAll) == v1::PADDING_ZERO_ALL);
static_assert(ToWireEnum<v1::SumOrder>(SumOrder::kRoundOnce) == v1::SUM_ORDER_ROUND_ONCE);
static_assert(ToWireEnum<v1::IdType>(IdType::kInt64) == v1::ID_TYPE_INT64);

struct BufferField {
  Buffer buffer;
  const char* name;
  bool (v1::Command::*has)() const;
  const v1::BufferRef& (v1::Command::*get)() const;
  v1::BufferRef* (v1::Command::*set)();
};

#define EXPERTD_FIELD(buffer, name) \
  { buffer, #name, &v1::Command::has_##name, &v1::Command::name, &v1::Command::mutable_##name }
constexpr BufferField kBufferFields[] = {
    EXPERTD_FIELD(kX, x),
    EXPERTD_FIELD(kXScales, x_scales),
    EXPERTD_FIELD(kXWeights, x_weights),
    EXPERTD_FIELD(kIds, ids),
    EXPERTD_FIELD(kWeights, weights),
    EXPERTD_FIELD(kBias0, bias0),
    EXPERTD_FIELD(kBias1, bias1),
    EXPERTD_FIELD(kHandle, handle),
    EXPERTD_FIELD(kOut, out),
    EXPERTD_FIELD(kOutScales, out_scales),
    EXPERTD_FIELD(kOutIds, out_ids),
    EXPERTD_FIELD(kOutWeights, out_weights),
    EXPERTD_FIELD(kOutTokens, out_tokens),
    EXPERTD_FIELD(kExpertCounts, expert_counts),
    EXPERTD_FIELD(kSourceCounts, source_counts),
    EXPERTD_FIELD(kMissing, missing),
    EXPERTD_FIELD(kExpertEnds, expert_ends),
};
#undef EXPERTD_FIELD
static_assert(std::size(kBufferFields) == kBuffers);

absl::StatusOr<uint64_t> ToReference(const v1::BufferRef& buffer, const char* name) {
  if (buffer.region() == 0 || buffer.region() >= kMaxRegions) {
    return absl::InvalidArgumentError(
        absl::StrFormat("`%s` is in region %d, which does not exist", name, buffer.region()));
  }
  if (buffer.offset() > kMaxOffset) {
    return absl::OutOfRangeError(absl::StrFormat(
        "`%s` has the offset %d, which is beyond any region", name, buffer.offset()));
  }
  return MakeReference(buffer.region(), buffer.offset());
}

}  // namespace

v1::Shape ToProto(const Shape& shape) {
  v1::Shape message;
  message.set_layout(ToWireEnum<v1::Layout>(shape.layout));
  message.set_format(ToWireEnum<v1::Format>(shape.format));
  message.set_hidden(shape.hidden);
  message.set_experts(shape.experts);
  message.set_topk(shape.topk);
  message.set_max_tokens(shape.max_tokens);
  message.set_scale_words(shape.scale_words);
  return message;
}

Shape FromProto(const v1::Shape& shape) {
  return {.layout = FromWireEnum<Layout>(shape.layout()),
          .format = FromWireEnum<Format>(shape.format()),
          .hidden = shape.hidden(),
          .experts = shape.experts(),
          .topk = shape.topk(),
          .max_tokens = shape.max_tokens(),
          .scale_words = shape.scale_words()};
}

v1::WindowLayout ToProto(const WindowLayout& layout) {
  v1::WindowLayout message;
  message.set_ranks(layout.ranks);
  message.set_slot_bytes(layout.slot_bytes);
  message.set_heap_bytes(layout.heap_bytes);
  message.set_heap_offset(layout.heap_offset());
  message.set_window_bytes(layout.bytes());
  message.set_nodes(layout.nodes);
  message.set_policy(ToWireEnum<v1::Policy>(layout.policy));
  message.set_pipe_bytes(layout.pipe_bytes);
  message.set_pipe_depth(layout.pipe_depth);
  message.set_high_throughput_only(layout.high_throughput_only);
  return message;
}

WindowLayout FromProto(const v1::WindowLayout& layout) {
  return {.ranks = layout.ranks(),
          .slot_bytes = layout.slot_bytes(),
          .heap_bytes = layout.heap_bytes(),
          .nodes = Max(layout.nodes(), 1),
          .policy = FromWireEnum<Policy>(layout.policy()),
          .pipe_bytes = layout.pipe_bytes(),
          .pipe_depth = layout.pipe_depth(),
          .high_throughput_only = layout.high_throughput_only()};
}

v1::Command ToProto(const Command& command) {
  v1::Command message;
  message.set_operation(static_cast<v1::Operation>(command.op));
  message.set_phase(ToWireEnum<v1::Phase>(command.phase));
  message.set_lane(command.lane);
  *message.mutable_shape() = ToProto(command.shape);
  message.set_tokens(command.tokens);
  message.set_capacity(command.capacity);
  message.set_id_type(ToWireEnum<v1::IdType>(command.id_type));
  message.set_scale_layout(ToWireEnum<v1::ScaleLayout>(command.scale_layout));
  message.set_reuse_handle(command.reuse_handle != 0);
  message.set_peer(command.peer);
  message.set_bytes(command.bytes);
  message.set_x_stride(command.x_stride);
  message.set_x_scales_row_stride(command.x_scales_row_stride);
  message.set_x_scales_word_stride(command.x_scales_word_stride);
  message.set_alignment(command.alignment);
  message.set_padding(ToWireEnum<v1::Padding>(command.padding));
  message.set_sum(ToWireEnum<v1::SumOrder>(command.sum));
  message.set_tag(command.tag);
  message.set_whole_weights(command.whole_weights != 0);
  message.set_after_count(command.after_count != 0);
  for (const BufferField& field : kBufferFields) {
    const uint64_t reference = command.buffers[field.buffer];
    if (reference == 0) continue;
    v1::BufferRef& buffer = *(message.*field.set)();
    buffer.set_region(reference >> kOffsetBits);
    buffer.set_offset(reference & kMaxOffset);
  }
  return message;
}

absl::StatusOr<Command> FromProto(const v1::Command& command) {
  Command result{.op = static_cast<Op>(command.operation()),
                 .phase = FromWireEnum<Phase>(command.phase()),
                 .lane = command.lane(),
                 .shape = FromProto(command.shape()),
                 .tokens = command.tokens(),
                 .capacity = command.capacity(),
                 .id_type = FromWireEnum<IdType>(command.id_type()),
                 .scale_layout = FromWireEnum<ScaleLayout>(command.scale_layout()),
                 .reuse_handle = command.reuse_handle() ? 1 : 0,
                 .peer = command.peer(),
                 .bytes = command.bytes(),
                 .x_stride = command.x_stride(),
                 .x_scales_row_stride = command.x_scales_row_stride(),
                 .x_scales_word_stride = command.x_scales_word_stride(),
                 .alignment = command.alignment(),
                 .padding = FromWireEnum<Padding>(command.padding()),
                 .sum = FromWireEnum<SumOrder>(command.sum()),
                 .tag = command.tag(),
                 .whole_weights = command.whole_weights(),
                 .after_count = command.after_count()};
  for (const BufferField& field : kBufferFields) {
    if (!(command.*field.has)()) continue;
    EXPERTD_ASSIGN_OR_RETURN(result.buffers[field.buffer],
                             ToReference((command.*field.get)(), field.name));
  }
  return result;
}

}  // namespace expertd
