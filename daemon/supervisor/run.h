#pragma once

#include <csignal>

#include "base/status.h"
#include "daemon/common/settings.h"

namespace expertd {

/// The exit status of a supervisor that has left its engines to a successor.
constexpr int kHandedOver = 75;

/// Blocks the signals on which the daemon acts, in this thread and so in all later ones.
sigset_t BlockSignals();

/// Serves until SIGTERM or SIGINT, and returns once all engines have ended.
absl::Status RunSupervisor(const Settings& settings);

}  // namespace expertd
