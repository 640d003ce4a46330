#pragma once

#include <vector>

namespace expertd::cli {

struct Summary {
  int samples = 0;
  double p50 = 0;
  double p99 = 0;
};

/// Percentiles by nearest rank: each is a sample, and p99 of fewer than 100 is the largest.
Summary Summarize(std::vector<double> samples);

}  // namespace expertd::cli
