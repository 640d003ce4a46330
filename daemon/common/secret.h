#pragma once

#include <string>

#include "base/status.h"

namespace expertd {

/// 128 bits that nobody can guess, in hexadecimal.
absl::StatusOr<std::string> NewSecret();

}  // namespace expertd
