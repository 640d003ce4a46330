#include "cli/bench/statistics.h"

#include <algorithm>

namespace expertd::cli {

Summary Summarize(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  const auto percentile = [&](size_t percent) {
    return samples[(samples.size() * percent + 99) / 100 - 1];
  };
  return {
      .samples = static_cast<int>(samples.size()), .p50 = percentile(50), .p99 = percentile(99)};
}

}  // namespace expertd::cli
