#pragma once

#include <string>

#include "absl/time/time.h"
#include "base/status.h"
#include "client/interruption.h"

namespace expertd::client {

/// Waits until something listens at `path`. Unlike gRPC's own wait, it gives up at once on an error
/// that no daemon's start would cure, such as a lack of permission.
absl::Status AwaitDaemon(const std::string& path, absl::Duration limit,
                         const Interruption& interruption);

}  // namespace expertd::client
