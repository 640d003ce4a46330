#pragma once

#include <functional>

#include "absl/time/clock.h"

namespace expertd::test {

/// Whether it comes true within half a minute.
inline bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return true;
}

}  // namespace expertd::test
