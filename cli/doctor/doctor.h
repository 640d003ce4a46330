#pragma once

#include <optional>
#include <string>

#include "cli/common/commands.h"
#include "expertd/expertd.h"

namespace expertd::cli {

struct DoctorOptions {
  /// Absent means a GPU if there is one.
  std::optional<expertd_backend> backend;
  /// The daemon's settings file, for its overrides of transports.
  std::string config;

  /// With `node` it checks the links to other hosts too. These are as in BenchOptions.
  std::optional<int> node;
  int nodes = 2;
  std::optional<int> ranks;
  std::string rendezvous;
  std::string peer_secret_file;
};

/// `expertctl doctor`. It is unwell if a check has failed.
Result RunDoctor(const AdminClient& daemon, const AdminOptions& admin,
                 const DoctorOptions& options);

}  // namespace expertd::cli
