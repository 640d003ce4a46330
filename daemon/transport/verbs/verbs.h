// The transport `verbs`: the proxy over reliable queue pairs of InfiniBand or RoCE.
#pragma once

#include "daemon/transport/proxy/nic.h"
#include "daemon/transport/transport.h"

namespace expertd::verbs {

absl::StatusOr<proxy::Nics> OpenNics(const TransportContext& context, int channels);

TransportKind Kind();

}  // namespace expertd::verbs
