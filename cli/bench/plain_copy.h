#pragma once

#include <cstdint>

#include "cli/bench/member.h"

namespace expertd::cli {

/// Times one memcpy, or one device-to-device cudaMemcpy, of `bytes` on rank 0. The other ranks get
/// a stopwatch that reads 0, and so sleep meanwhile.
absl::StatusOr<Stopwatch> PlainCopyStopwatch(Member& member, uint64_t bytes);

}  // namespace expertd::cli
