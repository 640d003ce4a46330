#pragma once

#include "daemon/transport/common/transport.h"

namespace expertd {

/// For `expertctl doctor`. Prints a line for each transport of this build, with tabs between its
/// name, "works" or "fails", and what it would use or why it cannot. Before that, a line with
/// "warns" reports each slow path that it would fall back to.
absl::Status PrintProbes(BackendKind backend, const TransportOptions& options);

}  // namespace expertd
