#include "reference/nvfp4.h"

#include <algorithm>
#include <cmath>

namespace expertd::reference {
namespace {

constexpr size_t kNvfp4Block = 16;

/// `code` is finite and not negative.
float FromFp8(Fp8 code) {
  const int exponent = code >> 3;
  const int significand = (code & 7) + (exponent == 0 ? 0 : 8);
  return std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - 10);
}

/// The code of the nearest value, and of two the even one.
int ToFp4(float value) {
  constexpr double kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const double size = std::min<double>(std::fabs(value), kValues[7]);
  int best = 0;
  for (int code = 1; code < 8; ++code) {
    const double gain = std::fabs(size - kValues[best]) - std::fabs(size - kValues[code]);
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return best + (std::signbit(value) ? 8 : 0);
}

}  // namespace

void CastToNvfp4(std::span<const Bf16> values, float global, std::span<uint8_t> bytes,
                 std::span<std::byte> scales) {
  std::ranges::fill(bytes, 0);
  std::ranges::fill(scales, std::byte{0});
  for (size_t first = 0; first < values.size(); first += kNvfp4Block) {
    Bf16 top = 0;
    for (const Bf16 value : values.subspan(first, kNvfp4Block))
      top = std::max<Bf16>(top, value & 0x7fff);
    const Fp8 scale = top >= kBf16Infinity ? kFp8Nan : ToFp8(global * (FromBf16(top) / 6));
    scales[first / kNvfp4Block] = std::byte{scale};
    if (scale == 0 || scale == kFp8Nan) continue;
    const float factor = global / FromFp8(scale);
    for (size_t i = first; i < first + kNvfp4Block; ++i) {
      bytes[i / 2] |= ToFp4(FromBf16(values[i]) * factor) << i % 2 * 4;
    }
  }
}

}  // namespace expertd::reference
