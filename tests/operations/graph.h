#pragma once

#include <functional>

#include "tests/operations/rank.h"

namespace expertd::test {

/// Queues calls on one lane's stream.
using Calls = std::function<absl::Status()>;

/// A CUDA graph of `calls` where there can be one, and otherwise `calls` themselves. It runs none.
absl::StatusOr<Calls> Record(Rank& rank, int lane, const Calls& calls);

}  // namespace expertd::test
