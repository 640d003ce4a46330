// The figures of a group that spans nodes. All ranks call these together.
#pragma once

#include <span>

#include "cli/bench/input_set.h"

namespace expertd::cli {

/// Runs each set's dispatch and then its combine, and reports the mean of what the transports say
/// that they have put, against one packed row for each token and other node that it goes to. It
/// also reports the NICs of this node's ranks.
absl::Status CountNetworkBytes(Member& member, std::span<InputSet> sets, Report& report);

/// Turns those bytes and the report's times into rates. In the token layout it also measures what
/// the transport's provider does by itself with large writes, while the group is idle.
absl::Status CompareWithProvider(Member& member, Report& report);

}  // namespace expertd::cli
