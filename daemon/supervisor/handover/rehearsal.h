// Before a supervisor hands over, it runs the installed program as a dry run, the *rehearsal*. This
// tries every step of a start without disturbing the running daemon, and prints a Successor.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/status.h"
#include "daemon/common/settings.h"

namespace expertd {

/// The program's first argument in a rehearsal. The second has the ports that the supervisor holds,
/// with commas between them, and the supervisor's own arguments follow. Releases must agree on this
/// and on Successor's line.
inline constexpr char kRehearsalArgument[] = "--rehearse";

/// What a rehearsal has found.
struct Successor {
  /// Looks for the result of ToLine() in all that a rehearsal has printed.
  static std::optional<Successor> Find(absl::string_view output);
  std::string ToLine() const;

  uint32_t protocol_version = 0;
  bool has_peers = false;
  std::string socket;
};

/// Fails as a supervisor with these settings would, once the present one has let its ports go.
absl::StatusOr<Successor> Rehearse(Settings settings, absl::string_view held_ports);

}  // namespace expertd
