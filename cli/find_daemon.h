#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace expertd::cli {

/// The sockets of the daemons that this user's Python programs have started for themselves. It is
/// empty if $EXPERTD_SOCKET names a daemon, or one listens at the default socket.
std::vector<std::string> FindPrivateDaemons();

/// Of those, the only one, or else the only one that has `group`, or any group if that is empty.
/// Returns an empty path if there is none at all.
absl::StatusOr<std::string> ChoosePrivateDaemon(const std::string& group);

/// Empty if the daemon does not answer within a second.
std::vector<std::string> GroupNamesAt(const std::string& socket);

}  // namespace expertd::cli
