// How the environment shapes the soak test. docs/developing/testing.md lists the variables.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/operations/groups.h"

namespace expertd::test {

struct SoakSettings {
  static absl::StatusOr<SoakSettings> FromEnvironment(expertd_backend backend);

  Mode mode;
  std::vector<GroupOptions> groups;
  int64_t seed;
  /// Of all groups together. 0 runs for all of `time`; otherwise it is a failure if that runs out.
  int64_t operations;
  absl::Duration time;
  /// For each new case.
  int replays;
};

}  // namespace expertd::test
