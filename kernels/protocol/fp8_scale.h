#pragma once

#include <cstring>

#include "kernels/abi/portable.h"

namespace expertd {

template <class To, class From>
EXPERTD_HD To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// How one block of values is cast to FP8.
struct Fp8Scale {
  /// What is stored beside the block.
  float scale;
  /// What each value is multiplied by.
  float factor;

  /// `largest` is the BF16 bits of the largest magnitude, where NaN ranks above Inf.
  EXPERTD_HD static Fp8Scale For(uint32_t largest, bool pow2) {
    constexpr float kLargestFp8 = 448.0F;
    constexpr uint32_t kInfinity = 0x7f80;
    if (largest >= kInfinity) return {BitCast<float>(0x7fffffffU), BitCast<float>(0x7fffffffU)};
    const float magnitude = Max(BitCast<float>(largest << 16), 1e-4F);
    const float scale = magnitude / kLargestFp8;
    if (!pow2) return {scale, kLargestFp8 / magnitude};
    const uint32_t exponent = (BitCast<uint32_t>(scale) + 0x7fffff) >> 23;
    return {BitCast<float>(exponent << 23), BitCast<float>((254 - exponent) << 23)};
  }
};

}  // namespace expertd
