#include "client/commands.h"

#include <bit>

#include "client/arguments.h"

namespace expertd::client {
namespace {

static_assert(std::bit_cast<Phase>(EXPERTD_PHASE_SEND) == Phase::kSend &&
              std::bit_cast<Phase>(EXPERTD_PHASE_RECEIVE) == Phase::kReceive);
static_assert(std::bit_cast<Layout>(EXPERTD_LAYOUT_EXPERT) == Layout::kExpert &&
              std::bit_cast<Layout>(EXPERTD_LAYOUT_EXPANDED) == Layout::kExpanded);
static_assert(std::bit_cast<Format>(EXPERTD_FORMAT_FP8) == Format::kFp8 &&
              std::bit_cast<Format>(EXPERTD_FORMAT_CAST_FP8) == Format::kCastFp8 &&
              std::bit_cast<Format>(EXPERTD_FORMAT_CAST_FP8_POW2) == Format::kCastFp8Pow2 &&
              std::bit_cast<Format>(EXPERTD_FORMAT_BYTES) == Format::kBytes &&
              std::bit_cast<Format>(EXPERTD_FORMAT_CAST_NVFP4) == Format::kCastNvfp4);
static_assert(std::bit_cast<ScaleLayout>(EXPERTD_SCALES_BY_COLUMN) == ScaleLayout::kByColumn &&
              std::bit_cast<ScaleLayout>(EXPERTD_SCALES_UE8M0) == ScaleLayout::kUe8m0 &&
              std::bit_cast<ScaleLayout>(EXPERTD_SCALES_TILED) == ScaleLayout::kTiled);
static_assert(std::bit_cast<Padding>(EXPERTD_PADDING_ZERO_ALL) == Padding::kZeroAll);
static_assert(std::bit_cast<SumOrder>(EXPERTD_SUM_ROUND_ONCE) == SumOrder::kRoundOnce);
static_assert(std::bit_cast<IdType>(EXPERTD_IDS_INT64) == IdType::kInt64);

uint64_t Address(const void* buffer) { return reinterpret_cast<uintptr_t>(buffer); }

template <class Args>
Command BatchCommand(Op op, const Args& args) {
  Command command = BareCommand(op, args.launch);
  command.shape = ToShape(args.shape);
  command.tokens = args.tokens;
  command.capacity = args.capacity;
  command.buffers[kMissing] = Address(args.missing);
  return command;
}

Command PipeCommand(Op op, Buffer buffer, const expertd_pipe_args& args) {
  Command command = BareCommand(op, args.launch);
  command.peer = args.peer;
  command.bytes = args.bytes;
  command.buffers[buffer] = Address(args.buffer);
  return command;
}

}  // namespace

Shape ToShape(const expertd_shape& shape) {
  return {.layout = ReadEnum<Layout>(shape.layout),
          .format = ReadEnum<Format>(shape.format),
          .hidden = shape.hidden,
          .experts = shape.experts,
          .topk = shape.topk,
          .max_tokens = shape.max_tokens,
          .scale_words = shape.scale_words};
}

Command BareCommand(Op op, const expertd_launch& launch) {
  const bool starts = ReadEnum<int32_t>(launch.phase) == EXPERTD_PHASE_START;
  return {.op = op,
          .phase = starts ? Phase::kSend : ReadEnum<Phase>(launch.phase),
          .lane = launch.lane};
}

Command DispatchCommand(const expertd_dispatch_args& args) {
  Command command = BatchCommand(Op::kDispatch, args);
  command.id_type = ReadEnum<IdType>(args.id_type);
  command.scale_layout = ReadEnum<ScaleLayout>(args.scale_layout);
  command.reuse_handle = args.reuse_handle != 0;
  command.x_stride = args.x_stride;
  command.x_scales_row_stride = args.x_scales_row_stride;
  command.x_scales_word_stride = args.x_scales_word_stride;
  command.alignment = args.alignment;
  command.padding = ReadEnum<Padding>(args.padding);
  command.tag = args.tag;
  command.whole_weights = args.whole_weights != 0;
  command.after_count = args.after_count != 0;
  command.buffers[kX] = Address(args.x);
  command.buffers[kXScales] = Address(args.x_scales);
  command.buffers[kIds] = Address(args.ids);
  command.buffers[kWeights] = Address(args.weights);
  command.buffers[kHandle] = Address(args.handle);
  command.buffers[kOut] = Address(args.out);
  command.buffers[kOutScales] = Address(args.out_scales);
  command.buffers[kOutIds] = Address(args.out_ids);
  command.buffers[kOutWeights] = Address(args.out_weights);
  command.buffers[kOutTokens] = Address(args.out_tokens);
  command.buffers[kExpertCounts] = Address(args.expert_counts);
  command.buffers[kSourceCounts] = Address(args.source_counts);
  command.buffers[kExpertEnds] = Address(args.expert_ends);
  return command;
}

Command CountCommand(const expertd_dispatch_args& args) {
  Command command = DispatchCommand(args);
  command.op = Op::kCount;
  return command;
}

Command CombineCommand(const expertd_combine_args& args) {
  Command command = BatchCommand(Op::kCombine, args);
  command.shape.format = Format::kBf16;
  command.shape.scale_words = 0;
  command.sum = ReadEnum<SumOrder>(args.sum);
  command.id_type = ReadEnum<IdType>(args.id_type);
  command.whole_weights = args.whole_weights != 0;
  command.buffers[kIds] = Address(args.ids);
  command.buffers[kHandle] = Address(args.handle);
  command.buffers[kX] = Address(args.x);
  command.buffers[kWeights] = Address(args.weights);
  command.buffers[kBias0] = Address(args.biases[0]);
  command.buffers[kBias1] = Address(args.biases[1]);
  command.buffers[kXWeights] = Address(args.x_weights);
  command.buffers[kOutWeights] = Address(args.out_weights);
  command.buffers[kOut] = Address(args.out);
  return command;
}

Command SendCommand(const expertd_pipe_args& args) { return PipeCommand(Op::kSend, kX, args); }

Command ReceiveCommand(const expertd_pipe_args& args) {
  return PipeCommand(Op::kReceive, kOut, args);
}

}  // namespace expertd::client
