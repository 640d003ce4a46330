#pragma once

#include <functional>

#include "absl/time/clock.h"

namespace expertd::test {

/// Whether `condition` comes to hold within `patience`.
inline bool Eventually(const std::function<bool()>& condition,
                       absl::Duration patience = absl::Seconds(30)) {
  const absl::Time deadline = absl::Now() + patience;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

}  // namespace expertd::test
