#pragma once

#include <string>

#include "absl/status/status.h"

namespace expertd::cli {

struct StatusOptions {
  std::string socket;
  bool json = false;
};

/// `expertctl status`.
absl::Status RunStatus(const StatusOptions& options);

}  // namespace expertd::cli
