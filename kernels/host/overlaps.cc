#include "kernels/host/overlaps.h"

#include <array>

#include "kernels/abi/check.h"
#include "kernels/host/failures.h"

namespace expertd {
namespace {

enum class Role {
  /// An input that only the send half reads.
  kSent,
  /// An input that the receive half reads too.
  kKept,
  /// An output, which only the receive half writes.
  kOutput,
  /// The handle of a dispatch that fills it. Both halves write it.
  kRouting,
};

Role RoleOf(const Command& command, Buffer buffer) {
  const bool combine = command.op == Op::kCombine;
  if (buffer >= kOut) return Role::kOutput;
  if (buffer == kHandle) return combine || command.reuse_handle != 0 ? Role::kKept : Role::kRouting;
  return !combine || buffer == kX || buffer == kXWeights ? Role::kSent : Role::kKept;
}

struct Range {
  Buffer buffer;
  Role role;
  uint64_t begin;
  uint64_t end;
};

/// Returns whether an output overlaps an input that is sent.
absl::StatusOr<bool> FindInPlace(const View& view, const Command& command,
                                 const Geometry& geometry) {
  std::array<Range, kBuffers> ranges;
  int count = 0;
  bool in_place = false;
  for (int index = 0; index < kBuffers; ++index) {
    const auto buffer = static_cast<Buffer>(index);
    const uint64_t begin = command.buffers[buffer];
    if (begin == 0) continue;
    const Range later{buffer, RoleOf(command, buffer), begin,
                      begin + NeedOf(view, command, geometry, buffer).bytes};
    if (later.role == Role::kSent && command.phase == Phase::kReceive) continue;
    // The enum Buffer lists inputs first, so in any conflict the later buffer is written.
    for (int i = 0; i < count && later.role >= Role::kOutput; ++i) {
      const Range& earlier = ranges[i];
      if (Max(earlier.begin, later.begin) >= Min(earlier.end, later.end)) continue;
      // `out` may be a bias: the warp that reads a piece of the bias then writes that same piece.
      const bool is_bias = (earlier.buffer == kBias0 || earlier.buffer == kBias1) &&
                           buffer == kOut && earlier.begin == begin;
      if (is_bias) continue;
      if (earlier.role != Role::kSent || later.role != Role::kOutput) {
        return RefusalStatus(command.op, {Cause::kOverlap, -1, buffer, earlier.buffer});
      }
      in_place = true;
    }
    ranges[count++] = later;
  }
  return in_place;
}

}  // namespace

bool IsOnlySent(const Command& command, Buffer buffer) {
  return RoleOf(command, buffer) == Role::kSent;
}

absl::Status CheckOverlaps(const View& view, const Command& command) {
  if (!HasShape(command.op)) return absl::OkStatus();
  return FindInPlace(view, command, Geometry::For(view, command)).status();
}

absl::Status SettleOverlaps(const View& view, Command& command) {
  if (!HasShape(command.op)) return absl::OkStatus();
  const Geometry geometry = Geometry::For(view, command);
  EXPERTD_ASSIGN_OR_RETURN(const bool in_place, FindInPlace(view, command, geometry));
  command.in_place = in_place && command.phase == Phase::kBoth;
  // A combine's rounds follow from the largest batch of any rank, which only its kernel knows.
  if (command.in_place == 0 || command.op != Op::kDispatch ||
      command.tokens <= geometry.round_tokens) {
    return absl::OkStatus();
  }
  return RefusalStatus(command.op,
                       {Cause::kInPlaceRounds, -1, 0, command.tokens, geometry.round_tokens});
}

std::optional<Command> WholeOf(const View& view, Command half) {
  half.phase = Phase::kBoth;
  const Geometry geometry = GeometryIfAny(view, half);
  if (!geometry.low_latency || FindInPlace(view, half, geometry).value_or(true))
    return std::nullopt;
  return half;
}

}  // namespace expertd
