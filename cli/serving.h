// `expertctl run` and `expertctl recover`. Their work is done in python/expertd/serving, since it
// is the Python package that has the modules to offer, and that knows how ranks share a daemon.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace expertd::cli {

struct ServingOptions {
  /// Empty unless the command line names one of the two.
  std::string command;
  std::string socket;
  std::string name;
  /// Zero unless given.
  absl::Duration timeout;
  int survive = 0;
  int workers = 1;
  /// The command to run, or the servers' addresses.
  std::vector<std::string> words;
};

/// Replaces this process, and returns only if it cannot.
absl::Status RunServing(const ServingOptions& options);

}  // namespace expertd::cli
