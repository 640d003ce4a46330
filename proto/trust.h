// Whether a client may hand its memory and its commands to whoever listens at a socket.
// docs/operating/daemon.md states the rules for users.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// The two ends of a connection, in the ids of the client's namespaces.
struct Parties {
  uid_t daemon = 0;
  /// Whether the daemon lies outside the client's PID namespace, as a sidecar does.
  bool in_other_container = false;
  /// Users whose daemon the client takes wherever it finds one.
  std::vector<uid_t> trusted;
  /// The id under which a user namespace shows all the users that it does not map.
  std::optional<uid_t> unmapped;
};

/// Fails with PERMISSION_DENIED unless the daemon's user is trusted, or only a trusted user can
/// have given it the place at `path`.
absl::Status CheckDaemonAt(const std::string& path, const Parties& parties);

/// The same for `socket`, which is connected to `path` and has sent nothing. It judges the process
/// that the kernel names as the peer, so a change of the path meanwhile gains nobody anything.
absl::Status CheckDaemon(const Fd& socket, const std::string& path);

}  // namespace expertd
