// The NVFP4 cast, from the definitions of its two number formats.
#pragma once

#include <span>

#include "reference/numbers.h"

namespace expertd::reference {

/// Fills `bytes` with two values each, and `scales` with one E4M3 for each 16 values and then
/// zeros.
void CastToNvfp4(std::span<const Bf16> values, float global, std::span<uint8_t> bytes,
                 std::span<std::byte> scales);

}  // namespace expertd::reference
