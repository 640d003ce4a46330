// Which parts of a command's buffers a half of an operation reads and writes.
#pragma once

#include "client/regions.h"
#include "kernels/staging/plan.h"

namespace expertd::client {

/// The output of a dispatch that tells which rows of the others are used.
Buffer RowCounts(const Command& command);
/// Whether the copies read RowCounts(), so that the engine must write it even if the caller does
/// not ask for it.
bool NeedsRowCounts(const Command& command, BufferSet unseen);

/// The copies between the `unseen` buffers of the caller's command and their dense twins in
/// `placed`. The buffers of both are addresses.
Staging PlanCopies(const View& view, const Command& given, const Command& placed, BufferSet unseen);

}  // namespace expertd::client
