// The GPU's arithmetic on 16 bytes of a row, for both protocols.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/protocol/block.h"

namespace expertd::gpu {

/// FP32 sums of eight BF16 values side by side.
struct Eight {
  float sums[8] = {};

  __device__ __forceinline__ void Add(float weight, uint4 values) {
    const uint32_t pairs[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[2 * i] = fmaf(weight, ptx::LowBf16(pairs[i]), sums[2 * i]);
      sums[2 * i + 1] = fmaf(weight, ptx::HighBf16(pairs[i]), sums[2 * i + 1]);
    }
  }
  __device__ __forceinline__ uint4 Rounded() const {
    const auto pair = [&](int i) { return ptx::PackBf16(sums[2 * i], sums[2 * i + 1]); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

/// Takes eight BF16 values into `largest`, each half of which is the bits of a magnitude.
__device__ __forceinline__ uint32_t LargestOf(uint32_t largest, uint4 v) {
  constexpr uint32_t kMagnitudes = 0x7fff7fff;
  largest = __vimax3_u16x2(largest, v.x & kMagnitudes, v.y & kMagnitudes);
  return __vimax3_u16x2(largest, v.z & kMagnitudes, v.w & kMagnitudes);
}

/// Eight BF16 values times `factor`, as FP8.
__device__ __forceinline__ uint2 ToFp8(uint4 v, float factor) {
  const auto two = [&](uint32_t pair) {
    return ptx::PackFp8(ptx::LowBf16(pair) * factor, ptx::HighBf16(pair) * factor);
  };
  return {two(v.x) | two(v.y) << 16, two(v.z) | two(v.w) << 16};
}

}  // namespace expertd::gpu
