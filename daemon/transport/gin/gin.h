// The transport in which the engine's kernel sends through NCCL's device API.
// See docs/developing/transports.md.
#pragma once

#include "daemon/transport/common/transport.h"

namespace expertd::gin {

TransportKind Kind();

}  // namespace expertd::gin
