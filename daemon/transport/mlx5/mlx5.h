#pragma once

#include "daemon/transport/common/transport.h"

namespace expertd::mlx5 {

/// The transport in which the engine's kernel writes an mlx5 NIC's send queues itself.
TransportKind Kind();

}  // namespace expertd::mlx5
