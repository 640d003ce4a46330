#pragma once

#include "absl/status/status.h"
#include "bench/report.pb.h"

namespace expertd::cli {

/// Writes a report to standard output, for people or as one line of JSON.
absl::Status Print(const Report& report, bool json);

}  // namespace expertd::cli
