// The NVFP4 cast of one block of values, for both backends.
#pragma once

#include "kernels/abi/command.h"
#include "kernels/protocol/fp8_scale.h"

namespace expertd {

struct Fp4Block {
  /// E2M1, the first in the lowest bits.
  uint64_t values;
  /// E4M3
  uint8_t scale;
};

/// Rounds to nearest even among 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and keeps the sign.
EXPERTD_HD uint32_t ToE2m1(float value) {
  const auto bits = BitCast<uint32_t>(value);
  const auto size = BitCast<float>(bits & 0x7fffffff);
  const auto one = [](bool passed) { return passed ? 1U : 0U; };
  return (bits >> 28 & 8) + one(size > 0.25F) + one(size >= 0.75F) + one(size > 1.25F) +
         one(size >= 1.75F) + one(size > 2.5F) + one(size >= 3.5F) + one(size > 5.0F);
}

/// `byte` is not NaN.
EXPERTD_HD float FromE4m3(uint32_t byte) {
  const uint32_t size = byte & 0x7f;
  const float value =
      size < 8 ? static_cast<float>(size) / 512 : BitCast<float>((size + (120 << 3)) << 20);
  return size == byte ? value : -value;
}

/// `pairs` are the block's BF16 values. to_fp8(value) rounds to E4M3 and saturates.
template <class ToFp8>
EXPERTD_HD Fp4Block CastToFp4(const uint32_t (&pairs)[kFp4Block / 2], float global, ToFp8 to_fp8) {
  constexpr uint32_t kInfinity = 0x7f80;
  constexpr uint8_t kNan = 0x7f;
  constexpr float kLargestFp4 = 6.0F;
  uint32_t largest = 0;
  EXPERTD_UNROLL
  for (const uint32_t pair : pairs) largest = Max(largest, Max(pair & 0x7fff, pair >> 16 & 0x7fff));
  const uint32_t scale = to_fp8(global * (BitCast<float>(largest << 16) / kLargestFp4));
  if (largest >= kInfinity || (scale & kNan) == kNan) return {0, kNan};
  if ((scale & kNan) == 0) return {0, 0};
  const float factor = global / FromE4m3(scale);
  uint64_t values = 0;
  EXPERTD_UNROLL
  for (int i = 0; i < kFp4Block / 2; ++i) {
    const uint32_t low = ToE2m1(BitCast<float>(pairs[i] << 16) * factor);
    const uint32_t high = ToE2m1(BitCast<float>(pairs[i] & 0xffff0000) * factor);
    values |= uint64_t{low | high << 4} << 8 * i;
  }
  return {values, static_cast<uint8_t>(scale)};
}

}  // namespace expertd
