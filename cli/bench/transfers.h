#pragma once

#include "cli/bench/member.h"

namespace expertd::cli {

/// Verifies and times dispatch and combine for each value of --tokens. It stops with DataLoss at
/// the first output that differs from the reference.
absl::Status BenchTransfers(Member& member);

}  // namespace expertd::cli
