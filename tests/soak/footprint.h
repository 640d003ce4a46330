// What the test's processes hold, to compare between two moments.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>

#include "tests/daemon/program.h"

namespace expertd::test {

struct Footprint {
  struct Process {
    /// "worker", "daemon" or "engine".
    std::string role;
    Usage usage;
  };

  std::map<pid_t, Process> processes;
  /// In use on the whole GPU: under MPS the driver cannot tell its clients apart.
  int64_t gpu_kib = 0;
};

/// Called in a worker, while all are idle. It covers all that the test's process has started.
absl::StatusOr<Footprint> MeasureFootprint(bool cuda);

/// Fails if anything has grown by more than an allocator's slack.
absl::Status CheckFlat(const Footprint& early, const Footprint& late);

/// A few lines: each role's totals at both moments.
std::string DescribeGrowth(const Footprint& early, const Footprint& late);

}  // namespace expertd::test
