// Waiting for child processes.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/time/time.h"
#include "base/status.h"

namespace expertd::test {

/// Reaps a child, waiting at most `patience`. Returns nothing if it still runs, OK if it exited
/// with status 0, and otherwise an error that says how it ended.
std::optional<absl::Status> Reap(pid_t child, absl::Duration patience = absl::ZeroDuration());

}  // namespace expertd::test
