#pragma once

#include "daemon/transport/common/transport.h"

namespace expertd::gin {

/// TransportKind::probe. NCCL tells whether it has GIN only by starting it, so where that is likely
/// this starts it for one rank.
absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options);

/// Fails on the CPU backend.
absl::Status RequireGpu(const Backend& backend);

}  // namespace expertd::gin
