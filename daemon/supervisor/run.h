#pragma once

#include "base/status.h"
#include "daemon/supervisor/settings.h"

namespace expertd {

/// The life of the supervisor: serves until it is told to stop, then waits for its engines. It must
/// be called while the process has one thread.
absl::Status RunSupervisor(const Settings& settings);

}  // namespace expertd
