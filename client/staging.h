// Staging areas, through which buffers pass that the engine cannot see. Their contents never
// outlive a call, even if that call is only the send half of a split one.
#pragma once

#include "client/regions.h"
#include "kernels/staging/plan.h"

namespace expertd::client {

/// The room with which both lanes can stage any dispatch or combine of this batch.
absl::StatusOr<uint64_t> StagingBytesFor(const Shape& shape, int ranks, int tokens, int capacity);

// These two take a checked command whose buffers are addresses.

/// The room that PlanStaging() needs.
uint64_t StagedBytes(const View& view, BufferSet unseen, Command command);
/// Points the `unseen` buffers into the room at `start`, and plans their copies.
Staging PlanStaging(const View& view, BufferSet unseen, std::byte* start, Command& command);

}  // namespace expertd::client
