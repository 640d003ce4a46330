// The transport `verbs`: the proxy over reliable queue pairs of InfiniBand or RoCE.
#pragma once

#include "daemon/transport/common/transport.h"
#include "daemon/transport/proxy/nic.h"

namespace expertd::verbs {

absl::StatusOr<proxy::Nics> OpenNics(const TransportContext& context, int channels);

TransportKind Kind();

}  // namespace expertd::verbs
