// The sizes that a caller needs before it allocates or joins. The public header has the contracts.
#pragma once

#include "base/status.h"
#include "expertd/expertd.h"
#include "kernels/abi/command.h"

namespace expertd::client {

/// It makes no allocation unless it refuses.
absl::StatusOr<expertd_sizes> SizesOf(const expertd_dispatch_args& args, int rank, int ranks);
absl::StatusOr<uint64_t> PackedSlotBytes(Shape shape, int ranks, bool rounds_once);
absl::StatusOr<uint64_t> WindowBytes(const expertd_join_options& options, int nodes);

}  // namespace expertd::client
