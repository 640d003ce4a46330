// The transports that this build has.
#pragma once

#include <span>
#include <string_view>

#include "daemon/transport/common/transport.h"

namespace expertd {

std::span<const TransportKind> TransportKinds();
/// Null if this build has none of that name.
const TransportKind* FindTransport(std::string_view name);
/// Returns the first error that any transport finds in the options.
absl::Status CheckTransportOptions(const TransportOptions& options);

}  // namespace expertd
