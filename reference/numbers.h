// BF16 and FP8 (E4M3) from their definitions, without the product's or CUDA's conversions.
#pragma once

#include <bit>
#include <cstdint>

namespace expertd::reference {

using Bf16 = uint16_t;
using Fp8 = uint8_t;

constexpr Bf16 kBf16Infinity = 0x7f80;
constexpr Bf16 kBf16Nan = 0x7fc0;
constexpr Fp8 kFp8Nan = 0x7f;
constexpr float kFp8Largest = 448;

constexpr bool IsBf16Nan(Bf16 value) { return (value & 0x7fff) > kBf16Infinity; }
constexpr bool IsFp8Nan(Fp8 value) { return (value & 0x7f) == kFp8Nan; }

constexpr float FromBf16(Bf16 value) { return std::bit_cast<float>(uint32_t{value} << 16); }

/// Rounds to nearest even.
constexpr Bf16 ToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const auto rounded = static_cast<Bf16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  return (bits & 0x7fffffff) > 0x7f800000 ? kBf16Nan : rounded;
}

/// Rounds a finite value to nearest even, and saturates.
constexpr Fp8 ToFp8(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  // Three of 23 fraction bits stay, and the exponent's bias goes from 127 to 7.
  const uint32_t normal = ((magnitude + 0x7ffff + (magnitude >> 20 & 1)) >> 20) - (120 << 3);
  // Subnormals are multiples of 2^-9, which is also the last place of floats around 2^14.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) -
                             std::bit_cast<uint32_t>(0x1p14F);
  const uint32_t code = magnitude < std::bit_cast<uint32_t>(0x1p-6F) ? subnormal : normal;
  return static_cast<Fp8>((bits >> 24 & 0x80) | (code < kFp8Nan ? code : kFp8Nan - 1));
}

static_assert(ToBf16(1 + 0x1p-8F) == 0x3f80 && ToBf16(1 + 0x3p-8F) == 0x3f82);
static_assert(ToFp8(1) == 0x38 && ToFp8(-kFp8Largest) == 0xfe && ToFp8(1000) == 0x7e);
static_assert(ToFp8(17) == ToFp8(16) && ToFp8(19) == ToFp8(20));
static_assert(ToFp8(0x1p-10F) == 0 && ToFp8(0x3p-10F) == 2 && ToFp8(0xfp-10F) == 8);

}  // namespace expertd::reference
