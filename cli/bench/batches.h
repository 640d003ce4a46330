// The routing and inputs of the whole group, which every rank works out for itself.
#pragma once

#include <cstdint>

#include "cli/bench/options.h"
#include "reference/batch.h"

namespace expertd::cli {

/// Input sets that the timed calls go round. Slots alternate, so with an even number a stale slot
/// would hold the right rows.
constexpr int kInputSets = 3;

/// A batch to time, with `tokens` on every rank. With a routing log, the sets start at even
/// distances in what follows its warm-up, and wrap around.
reference::Batch TimedBatch(const Plan& plan, int tokens, int set);

/// The routing log from token `first` on, dealt in runs of `tokens` to the ranks. At the log's end
/// ranks get fewer, or none.
reference::Batch LoggedBatch(const Plan& plan, int tokens, int64_t first);

}  // namespace expertd::cli
