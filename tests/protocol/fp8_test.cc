#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/rows.h"
#include "reference/numbers.h"

namespace expertd::test {
namespace {

/// The E4M3 code nearest to a magnitude, ties to even, by search over the format's definition.
int NearestCode(double magnitude) {
  const auto value = [](int code) {
    return code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
  };
  int best = 0;
  for (int code = 1; code < 0x7f; ++code) {
    const double gain = std::abs(value(best) - magnitude) - std::abs(value(code) - magnitude);
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return best;
}

TEST(Fp8, EveryBf16ValueInRangeGoesToItsNearestCode) {
  constexpr reference::Bf16 kLargest = reference::ToBf16(448);
  for (int bits = 0; bits <= kLargest; ++bits) {
    // With 448 in the block, the scale is 1.
    const std::vector<reference::Bf16> row = {kLargest, static_cast<reference::Bf16>(bits),
                                              static_cast<reference::Bf16>(bits | 0x8000)};
    struct {
      uint8_t codes[4];
      float scale;
    } out{};
    const Term to{reinterpret_cast<std::byte*>(&out)};
    cpu::CastRow({&to, 1}, reinterpret_cast<const std::byte*>(row.data()), 3, false, 4);
    const int code = NearestCode(reference::FromBf16(row[1]));
    ASSERT_EQ(out.scale, 1.0F);
    ASSERT_EQ(out.codes[1], code) << bits;
    ASSERT_EQ(out.codes[2], code | 0x80) << bits;
  }
}

}  // namespace
}  // namespace expertd::test
