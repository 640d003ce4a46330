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

/// How this supervisor has come to run.
struct Invocation {
  /// The path of the installed program, and the arguments. A reload tries it.
  std::vector<std::string> command;
  /// Why the reload before it has failed, if one has.
  std::string reload_error;
  /// Called once nothing more can keep it from serving.
  std::function<void()> on_start;
};

/// Serves until SIGTERM or SIGINT, and returns once all engines have ended.
absl::Status RunSupervisor(const Settings& settings, const Invocation& invocation);

}  // namespace expertd
