// Whether a command may run. The persistent kernel and the host apply the same checks.
#pragma once

#include "kernels/abi/atomics.h"
#include "kernels/abi/geometry.h"

namespace expertd {

EXPERTD_HD Fault BadField(Field field, int64_t value) {
  return {Cause::kBadField, -1, static_cast<int64_t>(field), value};
}

template <class Enum>
EXPERTD_HD bool UpTo(Enum value, Enum last) {
  return InRange(static_cast<int64_t>(value), static_cast<int64_t>(last) + 1);
}

EXPERTD_HD Fault CheckShape(const Shape& shape) {
  if (!UpTo(shape.layout, Layout::kExpanded)) {
    return BadField(Field::kLayout, static_cast<int>(shape.layout));
  }
  if (!UpTo(shape.format, Format::kCastNvfp4)) {
    return BadField(Field::kFormat, static_cast<int>(shape.format));
  }
  if (shape.hidden < 1 || shape.hidden > kMaxHidden || shape.hidden % kHiddenMultiple != 0 ||
      (shape.format == Format::kCastNvfp4 && shape.hidden % kFp4Block != 0)) {
    return BadField(Field::kHidden, shape.hidden);
  }
  if (shape.experts < 1 || shape.experts > kMaxExperts) {
    return BadField(Field::kExperts, shape.experts);
  }
  if (shape.topk < 1 || shape.topk > kMaxTopk) return BadField(Field::kTopk, shape.topk);
  if (!UpTo(shape.max_tokens, kMaxTokens) ||
      (shape.layout == Layout::kExpert && shape.max_tokens == 0)) {
    return BadField(Field::kMaxTokens, shape.max_tokens);
  }
  if (!UpTo(shape.scale_words, kMaxScaleWords)) {
    return BadField(Field::kScaleWords, shape.scale_words);
  }
  return {};
}

EXPERTD_HD Fault CheckBatch(const Shape& shape, int tokens, int capacity) {
  if (const Fault fault = CheckShape(shape)) return fault;
  if (shape.max_tokens != 0 && tokens > shape.max_tokens) {
    return {Cause::kTooManyTokens, -1, 0, tokens, shape.max_tokens};
  }
  if (!UpTo(tokens, kMaxTokens)) return BadField(Field::kTokens, tokens);
  if (!UpTo(capacity, kMaxCapacity)) return BadField(Field::kCapacity, capacity);
  return {};
}

EXPERTD_HD Fault CheckInputFields(const Command& command) {
  const Shape& shape = command.shape;
  if (!UpTo(command.id_type, IdType::kInt64)) {
    return BadField(Field::kIdType, static_cast<int>(command.id_type));
  }
  if (!UpTo(command.scale_layout, ScaleLayout::kTiled) ||
      (command.scale_layout == ScaleLayout::kUe8m0 && shape.format != Format::kCastFp8Pow2)) {
    return BadField(Field::kScaleLayout, static_cast<int>(command.scale_layout));
  }
  if (!UpTo(command.alignment, kMaxAlignment))
    return BadField(Field::kAlignment, command.alignment);
  if (!UpTo(command.padding,
            shape.layout == Layout::kExpanded ? Padding::kZeroAll : Padding::kNone)) {
    return BadField(Field::kPadding, static_cast<int>(command.padding));
  }
  if (!UpTo(command.sum, SumOrder::kRoundOnce)) {
    return BadField(Field::kSum, static_cast<int>(command.sum));
  }
  if (command.tag < 0) return BadField(Field::kTag, command.tag);
  const int value_bytes = TakesBytes(shape.format) ? 1 : 2;
  if (command.x_stride != 0 && (command.op == Op::kCombine || command.x_stride > kMaxStride ||
                                command.x_stride < int64_t{shape.hidden} * value_bytes ||
                                (command.x_stride & (kHiddenMultiple * value_bytes - 1)) != 0)) {
    return BadField(Field::kXStride, command.x_stride);
  }
  if (!UpTo(command.x_scales_row_stride, kMaxStride)) {
    return BadField(Field::kXScalesStride, command.x_scales_row_stride);
  }
  if (!UpTo(command.x_scales_word_stride, kMaxStride)) {
    return BadField(Field::kXScalesStride, command.x_scales_word_stride);
  }
  return {};
}

/// Checks all that needs no geometry.
EXPERTD_HD Fault CheckFields(const Command& command) {
  if (command.op < Op::kPing || command.op > Op::kReceive) {
    return BadField(Field::kOp, static_cast<int>(command.op));
  }
  if (!InRange(command.lane, kLanes)) return BadField(Field::kLane, command.lane);
  if (!UpTo(command.phase, Phase::kReceive)) {
    return BadField(Field::kPhase, static_cast<int>(command.phase));
  }
  if (!HasShape(command.op)) return {};
  if (const Fault fault = CheckBatch(command.shape, command.tokens, command.capacity)) return fault;
  return CheckInputFields(command);
}

EXPERTD_HD Fault CheckPipe(const View& view, const Command& command) {
  const auto most = static_cast<int64_t>(view.layout.pipe_bytes);
  if (command.phase != Phase::kBoth)
    return BadField(Field::kPhase, static_cast<int>(command.phase));
  if (!InRange(command.peer, view.ranks()) || command.peer == view.rank) {
    return BadField(Field::kPeer, command.peer);
  }
  if (command.bytes < 0 || command.bytes % 4 != 0) return BadField(Field::kBytes, command.bytes);
  if (most == 0 || command.bytes > most) return {Cause::kPipeTooSmall, -1, 0, command.bytes, most};
  return {};
}

/// Checks that the window's slots or pipes can carry the command.
EXPERTD_HD Fault CheckRoom(const View& view, const Command& command, const Geometry& geometry) {
  if (command.starts != 0 &&
      (!geometry.low_latency || command.phase != Phase::kBoth || command.in_place != 0)) {
    return BadField(Field::kPhase, static_cast<int>(command.phase));
  }
  if (!HasShape(command.op)) return IsPipe(command.op) ? CheckPipe(view, command) : Fault{};
  const auto have = static_cast<int64_t>(view.layout.slot_bytes);
  if (geometry.rows > INT32_MAX) return BadField(Field::kMaxTokens, command.shape.max_tokens);
  if (geometry.round_tokens == 0) {
    const uint64_t need = geometry.slot.bytes(1, geometry.round_rows(command));
    return {Cause::kSlotTooSmall, -1, 0, have, static_cast<int64_t>(need)};
  }
  // Under the policy `mask` a batch must fit one round, since ranks that disagree on who is missing
  // could disagree on the number of rounds.
  const bool masks = view.layout.masks() && command.op != Op::kCount;
  if (!masks && command.phase == Phase::kBoth && command.starts == 0) return {};
  if (command.shape.max_tokens == 0) {
    const bool by_token = command.op == Op::kDispatch && command.shape.layout == Layout::kToken;
    if (!by_token || masks || view.layout.relayed()) return BadField(Field::kMaxTokens, 0);
    if (command.tokens <= geometry.round_tokens) return {};
    const uint64_t need = geometry.slot.bytes(command.tokens, 1);
    return {Cause::kSplitTooLarge, -1, 0, have, static_cast<int64_t>(need)};
  }
  if (!geometry.unsummed_fits) {
    const uint64_t need = geometry.slot.bytes(command.shape.max_tokens, geometry.unsummed_rows);
    return {masks ? Cause::kMaskTooLarge : Cause::kSplitTooLarge, -1, 0, have,
            static_cast<int64_t>(need)};
  }
  return {};
}

/// What a command wants of one of its buffers.
struct BufferNeed {
  /// kIgnored is for a buffer of the dispatch that a count or a reused handle makes needless.
  enum Use { kUnused, kIgnored, kOptional, kRequired };

  BufferNeed() = default;
  EXPERTD_HD BufferNeed(Use how, uint64_t size = 0, uint64_t aligned_to = 4)  // NOLINT(google-*)
      : use(how), alignment(static_cast<uint32_t>(aligned_to)), bytes(size) {}

  Use use = kUnused;
  uint32_t alignment = 4;
  uint64_t bytes = 0;
};

EXPERTD_HD BufferNeed NeedOfDispatch(const View& view, const Command& command, const Geometry& g,
                                     Buffer buffer) {
  using enum BufferNeed::Use;
  const Shape& shape = command.shape;
  const uint64_t id_bytes = command.id_type == IdType::kInt64 ? 8 : 4;
  const uint64_t ids = static_cast<uint64_t>(command.tokens) * shape.topk;
  const uint64_t rows = g.rows;
  const uint64_t experts = g.experts.count(view.rank);
  const bool by_token = shape.layout == Layout::kToken;
  const bool by_expert = shape.layout == Layout::kExpert;
  const BufferNeed::Use token_only = by_token ? kOptional : kUnused;
  const BufferNeed::Use not_by_expert = by_expert ? kUnused : kOptional;
  switch (buffer) {
    case kX: return {kRequired, g.x_bytes(command), 16};
    case kXScales:
      if (shape.format != Format::kCastNvfp4 && (!TakesBytes(shape.format) || g.scale_words == 0))
        return {};
      return {kRequired, g.x_scales_bytes(command)};
    case kIds:
      if (command.reuse_handle != 0) return {kIgnored};
      return {kRequired, ids * id_bytes, id_bytes};
    case kWeights: return {command.buffers[kOutWeights] != 0 ? kRequired : not_by_expert, ids * 4};
    case kHandle: return {kRequired, g.handle.bytes, 16};
    case kOut: return {kRequired, rows * g.row_bytes, 16};
    case kOutScales:
      return {g.scale_words != 0 ? kRequired : kUnused, g.out_scales_bytes(view, command)};
    case kOutIds: return {token_only, rows * shape.topk * id_bytes, id_bytes};
    case kOutWeights: return {not_by_expert, rows * (by_token ? shape.topk : 1) * 4};
    case kOutTokens: return {kOptional, rows * 4};
    case kExpertCounts: return {kOptional, experts * 4};
    case kSourceCounts: return {kOptional, (by_expert ? experts : 1) * view.ranks() * 4};
    case kExpertEnds: return {not_by_expert, 2 * experts * 4};
    default: return {};
  }
}

EXPERTD_HD BufferNeed NeedOfCombine(const Command& command, const Geometry& g, Buffer buffer) {
  using enum BufferNeed::Use;
  const Shape& shape = command.shape;
  const uint64_t weight_bytes = shape.topk * sizeof(float);
  const uint64_t row_bytes = uint64_t{2} * shape.hidden;
  const uint64_t id_bytes = command.id_type == IdType::kInt64 ? 8 : 4;
  const bool carries = command.buffers[kXWeights] != 0 || command.buffers[kOutWeights] != 0;
  const BufferNeed::Use carried = carries && shape.layout != Layout::kExpert ? kRequired : kUnused;
  switch (buffer) {
    case kX: return {kRequired, g.rows * row_bytes, 16};
    case kXWeights:
      return {carried, g.rows * (shape.layout == Layout::kToken ? weight_bytes : sizeof(float))};
    case kIds:
      if (shape.layout != Layout::kExpert) return {};
      return {kOptional, command.tokens * id_bytes * shape.topk, id_bytes};
    case kWeights: return {kOptional, command.tokens * weight_bytes};
    case kBias0:
    case kBias1: return {kOptional, command.tokens * row_bytes, 16};
    case kHandle: return {kRequired, g.handle.bytes, 16};
    case kOut: return {kRequired, command.tokens * row_bytes, 16};
    case kOutWeights: return {carried, command.tokens * weight_bytes};
    default: return {};
  }
}

EXPERTD_HD BufferNeed NeedOf(const View& view, const Command& command, const Geometry& geometry,
                             Buffer buffer) {
  if (IsPipe(command.op) && buffer == (command.op == Op::kSend ? kX : kOut)) {
    return {BufferNeed::kRequired, static_cast<uint64_t>(command.bytes), 16};
  }
  if (!HasShape(command.op)) return {};
  if (buffer == kMissing) return {BufferNeed::kOptional, view.ranks() * sizeof(int32_t)};
  if (command.op == Op::kCombine) return NeedOfCombine(command, geometry, buffer);
  const bool counted = buffer == kIds || buffer == kExpertCounts || buffer == kSourceCounts ||
                       buffer == kExpertEnds || (buffer == kHandle && command.reuse_handle != 0);
  if (command.op == Op::kCount && !counted) return {BufferNeed::kIgnored};
  const BufferNeed need = NeedOfDispatch(view, command, geometry, buffer);
  return need.use == BufferNeed::kUnused ? BufferNeed{} : need;
}

/// `value` is the buffer's address or reference.
EXPERTD_HD Fault CheckBuffer(const BufferNeed& need, Buffer buffer, uint64_t value) {
  if (value == 0) {
    if (need.use != BufferNeed::kRequired || need.bytes == 0) return {};
    return {Cause::kMissingBuffer, -1, buffer};
  }
  if (need.use == BufferNeed::kUnused) return {Cause::kUnusedBuffer, -1, buffer};
  if (need.bytes != 0 && (value & (need.alignment - 1)) != 0) {
    return {Cause::kMisaligned, -1, buffer, 0, static_cast<int64_t>(need.alignment)};
  }
  return {};
}

/// The region that a reference names, whose address is 0 if there is none.
EXPERTD_HD Region RegionOf(uint64_t reference, const Region* regions, uint64_t region_count) {
  const uint64_t index = reference >> kOffsetBits;
  if (index >= region_count) return {};
  // Another thread of the engine has mapped the region. The doorbell is rung after that, but the
  // ordering passes through the worker's process, where ThreadSanitizer cannot see it.
  const uint64_t& address = regions[index].address;
  return {kOnGpu ? LoadRelaxed<Scope::kGpu>(address) : LoadAcquire(address),
          LoadRelaxed<Scope::kGpu>(regions[index].bytes)};
}

/// Turns a reference into an address in its `region`, or into 0 if no bytes are needed.
EXPERTD_HD Fault ResolveBuffer(const BufferNeed& need, Buffer buffer, const Region& region,
                               uint64_t& value) {
  if (value == 0 || need.bytes == 0) {
    value = 0;
    return {};
  }
  const uint64_t index = value >> kOffsetBits;
  const uint64_t offset = value & kMaxOffset;
  if (region.address == 0) return {Cause::kUnknownRegion, -1, buffer, static_cast<int64_t>(index)};
  if (offset + need.bytes > region.bytes) {
    return {Cause::kOutsideRegion, -1, buffer, static_cast<int64_t>(offset + need.bytes),
            static_cast<int64_t>(region.bytes)};
  }
  value = region.address + offset;
  return CheckBuffer(need, buffer, value);
}

}  // namespace expertd
