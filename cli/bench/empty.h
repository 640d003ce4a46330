#pragma once

#include "cli/bench/member.h"

namespace expertd::cli {

/// Times an empty command and, with the gRPC entry, a bare round trip beside it.
absl::Status BenchEmpty(Member& member);

}  // namespace expertd::cli
