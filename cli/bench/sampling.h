// What a sample is, and how many are taken.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cli/bench/member.h"
#include "cli/bench/statistics.h"

namespace expertd::cli {

/// Makes one call of what is being timed. `index` counts the calls, so that inputs can rotate.
using Call = std::function<absl::Status(int index)>;

/// Replays a graph of `calls` calls, and yields the mean time of one.
absl::StatusOr<Stopwatch> GraphStopwatch(Member& member, int calls, const Call& call);
/// The same with no graph, for calls that cost the host less than the device.
absl::StatusOr<Stopwatch> StreamStopwatch(Member& member, int calls, Call call);
/// Times one call by the host's clock.
Stopwatch HostStopwatch(Call call);
/// Does `first`, untimed, before each sample.
Stopwatch After(Work first, Stopwatch stopwatch);

/// Samples the stopwatches in turn, so that a change in the machine's load hits all alike, until
/// --iterations or --seconds is reached, but at least `fewest` times. A sample is the slowest
/// rank's. All ranks call it together, and all get the same summaries.
absl::StatusOr<std::vector<Summary>> Sample(Member& member, std::span<const Stopwatch> stopwatches,
                                            int fewest);

}  // namespace expertd::cli
