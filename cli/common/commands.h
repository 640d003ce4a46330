// The commands that talk to a daemon. docs/operating/expertctl.md describes each.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace expertd::cli {

class AdminClient;

/// How a command that has got its answer ends.
enum class Outcome { kWell, kUnwell };
using Result = absl::StatusOr<Outcome>;

/// The command line. Each command reads its own part.
struct AdminOptions {
  std::string socket;
  absl::Duration wait = absl::Seconds(5);
  bool json = false;
  /// Empty means all.
  std::string group;

  // health
  bool live = false;
  bool groups = false;
  // timeout set
  absl::Duration timeout;
  // mask, unmask
  int rank = 0;
  // drain
  bool cancel = false;
  absl::Duration drain_for;
  // top; a count of 0 has no end
  absl::Duration interval = absl::Seconds(1);
  int count = 0;
  // trace
  std::string output = "expertd-trace.json";
  // events
  std::optional<uint64_t> after;
  bool no_follow = false;
};

Result RunHealth(const AdminClient& daemon, const AdminOptions& options);
Result RunStatus(const AdminClient& daemon, const AdminOptions& options);
Result RunTop(const AdminClient& daemon, const AdminOptions& options);
Result RunWhy(const AdminClient& daemon, const AdminOptions& options);
Result RunTrace(const AdminClient& daemon, const AdminOptions& options);
Result RunEvents(const AdminClient& daemon, const AdminOptions& options);
Result RunGetTimeout(const AdminClient& daemon, const AdminOptions& options);
Result RunSetTimeout(const AdminClient& daemon, const AdminOptions& options);
Result RunMask(const AdminClient& daemon, const AdminOptions& options);
Result RunUnmask(const AdminClient& daemon, const AdminOptions& options);
Result RunDrain(const AdminClient& daemon, const AdminOptions& options);

}  // namespace expertd::cli
