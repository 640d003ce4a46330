#pragma once

#include <csignal>
#include <functional>
#include <string>
#include <vector>

#include "base/status.h"
#include "daemon/common/settings.h"

namespace expertd {

/// The exit status of a supervisor that has left its engines to a successor.
constexpr int kHandedOver = 75;

/// Blocks the signals on which the daemon acts, in this thread and so in all later ones.
sigset_t BlockSignals();

/// How this supervisor was started.
struct Invocation {
  /// The installed program's path and the arguments, which a reload rehearses.
  std::vector<std::string> command;
  /// Why the preceding reload failed, or empty.
  std::string reload_error;
  /// Called once no step of the start can fail any more.
  std::function<void()> on_start;
};

/// Serves until SIGTERM or SIGINT, and returns once all engines have ended.
absl::Status RunSupervisor(const Settings& settings, const Invocation& invocation);

}  // namespace expertd
