// Which parts of a command's buffers a half of an operation reads and writes.
#pragma once

#include "client/regions.h"
#include "kernels/staging/plan.h"

namespace expertd::client {

/// The output of a dispatch that tells how many rows of its other outputs are used.
Buffer RowCounts(const Command& command);
/// Whether the copies read RowCounts(), so that the engine must write it even if the caller does
/// not ask for it.
bool NeedsRowCounts(const Command& command, BufferSet unseen);

/// Plans the copies between the buffers of `given` that the engine cannot see (`unseen`) and their
/// dense staging copies in `placed`. The buffers of both commands are addresses.
Staging PlanCopies(const View& view, const Command& given, const Command& placed, BufferSet unseen);

}  // namespace expertd::client
