#pragma once

#include "tests/operations/rank.h"
#include "tests/support/capture.h"

namespace expertd::test {

/// A CUDA graph of `calls` where there can be one, and otherwise `calls` themselves. It runs none.
absl::StatusOr<Calls> Record(Rank& rank, int lane, const Calls& calls);

}  // namespace expertd::test
