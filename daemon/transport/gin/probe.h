#pragma once

#include "daemon/transport/common/transport.h"
#include "daemon/transport/verbs/ports.h"

namespace expertd::gin {

/// TransportKind::probe. NCCL tells whether it has GIN only by starting it, so where that is likely
/// this starts it for one rank.
absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options);

/// NCCL's GDAKI backend sends packets of 4,096 bytes whatever the port can carry, which a trial
/// with one rank does not show. `gin_type` is the value of NCCL_GIN_TYPE.
absl::Status CheckMtu(const verbs::Route& route, std::string_view gin_type);

/// Fails on the CPU backend.
absl::Status RequireGpu(const Backend& backend);

}  // namespace expertd::gin
