// Reads the operator's overrides. An error names the flag and what it takes.
#pragma once

#include <initializer_list>

#include "daemon/transport/common/transport.h"

namespace expertd {

/// Empty if it is not set.
std::string TextOption(const TransportOptions& options, const std::string& name);

absl::StatusOr<int> NumberOption(const TransportOptions& options, const std::string& name,
                                 int fallback, int least, int most);

/// The first choice is the default.
absl::StatusOr<std::string> ChoiceOption(const TransportOptions& options, const std::string& name,
                                         std::initializer_list<const char*> choices);

}  // namespace expertd
