// The transport `fabric`: the proxy over libfabric.
#pragma once

#include "daemon/transport/common/transport.h"
#include "daemon/transport/proxy/nic.h"

namespace expertd::fabric {

absl::StatusOr<proxy::Nics> OpenNics(const TransportContext& context, int channels);

TransportKind Kind();

}  // namespace expertd::fabric
