#pragma once

#include "absl/status/status.h"
#include "cli/bench/options.h"

namespace expertd::cli {

/// `expertctl bench`. It forks, so the caller has used neither threads, gRPC nor CUDA. Returns
/// DataLoss if an output differs from the reference, and Cancelled after Ctrl-C.
absl::Status RunBench(const BenchOptions& options);

}  // namespace expertd::cli
