#pragma once

#include <string>

#include "absl/time/time.h"
#include "base/status.h"
#include "expertd/expertd.h"
#include "kernels/host/backend.h"

namespace expertd::client {

/// A caller's options, with the environment variables applied.
struct Settings {
  /// Its enumerations are in range. Its strings are the caller's, and last only for the join.
  expertd_join_options options;
  /// The arguments of Backend::Open().
  BackendKind backend;
  std::string device;
  std::string socket;
  /// Empty where neither the caller nor the environment names one.
  std::string rendezvous;
  std::string transport;
  /// How long to wait for a daemon that is not there yet.
  absl::Duration daemon_wait;
};

/// Checks all that can be checked without a daemon, so that bad options fail at once.
absl::StatusOr<Settings> MakeSettings(const expertd_join_options& options);

}  // namespace expertd::client
