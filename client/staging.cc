#include "client/staging.h"

#include <algorithm>

#include "client/copies.h"
#include "kernels/abi/check.h"
#include "kernels/host/commands.h"

namespace expertd::client {
namespace {

/// A dummy address for when only sizes matter. It is not 0, which would mean no buffer.
constexpr uint64_t kSomewhere = kHeapAlignment;

/// The copies may need counts that the caller has not asked for.
BufferSet WithRowCounts(const Command& command, BufferSet unseen) {
  const Buffer counts = RowCounts(command);
  return NeedsRowCounts(command, unseen) && command.buffers[counts] == 0 ? unseen.set(counts)
                                                                         : unseen;
}

/// Gives each of the `staged` buffers a dense place from `start` on. Returns the bytes used.
uint64_t Place(const View& view, BufferSet staged, uint64_t start, Command& command) {
  if (staged[kX]) command.x_stride = 0;
  if (staged[kXScales]) command.x_scales_row_stride = command.x_scales_word_stride = 0;
  const Geometry geometry = GeometryIfAny(view, command);
  uint64_t used = 0;
  for (int index = 0; index < kBuffers; ++index) {
    if (!staged[index]) continue;
    command.buffers[index] = start + used;
    const uint64_t bytes = NeedOf(view, command, geometry, static_cast<Buffer>(index)).bytes;
    used += AlignUp(bytes, kHeapAlignment);
  }
  return used;
}

}  // namespace

absl::StatusOr<uint64_t> StagingBytesFor(const Shape& shape, int ranks, int tokens, int capacity) {
  EXPERTD_RETURN_IF_ERROR(HandleBytesFor(shape, ranks, tokens, capacity).status());
  // No rank has more experts than rank 0.
  const View view{.layout = {.ranks = ranks}, .rank = 0};
  uint64_t most = 0;
  for (const Op op : {Op::kDispatch, Op::kCombine}) {
    Command command{.op = op,
                    .shape = shape,
                    .tokens = tokens,
                    .capacity = capacity,
                    .id_type = IdType::kInt64,
                    .scale_layout = ScaleLayout::kTiled};
    most = std::max(most, Place(view, BufferSet().set(), kSomewhere, command));
  }
  return kLanes * most;
}

uint64_t StagedBytes(const View& view, BufferSet unseen, Command command) {
  return Place(view, WithRowCounts(command, unseen), kSomewhere, command);
}

Staging PlanStaging(const View& view, BufferSet unseen, std::byte* start, Command& command) {
  const Command given = command;
  Place(view, WithRowCounts(given, unseen), reinterpret_cast<uintptr_t>(start), command);
  return PlanCopies(view, given, command, unseen);
}

}  // namespace expertd::client
