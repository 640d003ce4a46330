#include "kernels/cpu/rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/protocol/fp8_scale.h"
#include "kernels/protocol/nvfp4.h"

namespace expertd::cpu {
namespace {

// The loops below have no branches, so that they vectorise.

inline float FromBf16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

inline uint16_t ToBf16(float value) {
  const auto bits = BitCast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return static_cast<uint16_t>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : rounded);
}

/// E4M3, rounded to nearest even and saturated.
inline uint8_t ToFp8(float value) {
  constexpr uint32_t kSmallestNormal = 121U << 23;
  // Adding 2^14 leaves a subnormal's multiples of 2^-9 in the low bits, rounded by the FPU.
  constexpr float kSubnormalShift = 16384.0F;
  const auto bits = BitCast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t normal = ((magnitude + 0x7ffff + (magnitude >> 20 & 1)) >> 20) - (120U << 3);
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + kSubnormalShift) & 0xf;
  const uint32_t finite = magnitude < kSmallestNormal ? subnormal : std::min(normal, 0x7eU);
  return static_cast<uint8_t>(magnitude > 0x7f800000 ? 0x7f : finite | (bits >> 24 & 0x80));
}

Fp8Scale ScaleOf(const uint16_t* block, int values, bool pow2) {
  uint16_t largest = 0;
  for (int i = 0; i < values; ++i) largest = std::max<uint16_t>(largest, block[i] & 0x7fff);
  return Fp8Scale::For(largest, pow2);
}

float CastBlock(const uint16_t* from, int values, bool pow2, uint8_t* to) {
  const Fp8Scale scale = ScaleOf(from, values, pow2);
  for (int i = 0; i < values; ++i) to[i] = ToFp8(FromBf16(from[i]) * scale.factor);
  return scale.scale;
}

constexpr int kSumValues = 512;

// Without the FMA instruction each std::fma is a library call, so these functions get a clone that
// uses it. ThreadSanitizer cannot run the resolver that picks a clone.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define EXPERTD_WITH_FMA __attribute__((target_clones("fma", "default")))
#else
#define EXPERTD_WITH_FMA
#endif

EXPERTD_WITH_FMA void AddEight(float* sums, float weight, const Unit& unit) {
  const auto values = std::bit_cast<std::array<uint16_t, 8>>(unit);
  for (int i = 0; i < 8; ++i) sums[i] = std::fma(weight, FromBf16(values[i]), sums[i]);
}

EXPERTD_WITH_FMA void SumColumns(std::span<const Term> terms, int first, int values, uint16_t* to) {
  std::array<float, kSumValues> total{};
  std::array<float, kSumValues> node{};
  std::array<float, kSumValues> part{};
  const auto close = [values](auto& from, auto& into) {
    for (int i = 0; i < values; ++i) {
      into[i] += FromBf16(ToBf16(from[i]));
      from[i] = 0.0F;
    }
  };
  for (const Term& term : terms) {
    const uint16_t* row = reinterpret_cast<const uint16_t*>(term.row) + first;
    if (term.fold == Fold::kAdd) {
      for (int i = 0; i < values; ++i) total[i] += FromBf16(row[i]);
      continue;
    }
    if (!IsLeftOut(term.weight)) {
      for (int i = 0; i < values; ++i) part[i] = std::fma(term.weight, FromBf16(row[i]), part[i]);
    }
    if (term.fold != Fold::kOpen) close(part, term.fold == Fold::kClose ? total : node);
    if (term.fold == Fold::kCloseNode) close(node, total);
  }
  for (int i = 0; i < values; ++i) to[first + i] = ToBf16(total[i]);
}

}  // namespace

void CopyRow(std::span<const Term> to, const std::byte* from, int bytes) {
  for (const Term& place : to) {
    if (place.row != nullptr) std::memcpy(place.row, from, bytes);
  }
}

void CastRow(std::span<const Term> to, const std::byte* from, int values, bool pow2,
             int64_t scales_offset) {
  std::array<uint8_t, kMaxHidden> row;
  std::array<float, kMaxHidden / kScaleBlock> scales;
  const int blocks = CeilDiv(values, kScaleBlock);
  for (int block = 0; block < blocks; ++block) {
    const int first = block * kScaleBlock;
    scales[block] = CastBlock(reinterpret_cast<const uint16_t*>(from) + first,
                              std::min(kScaleBlock, values - first), pow2, &row[first]);
  }
  for (const Term& place : to) {
    if (place.row == nullptr) continue;
    std::memcpy(place.row, row.data(), values);
    std::memcpy(place.row + scales_offset, scales.data(), blocks * sizeof(float));
  }
}

void CastRowToFp4(std::span<const Term> to, const std::byte* from, int values, float global,
                  int64_t scales_offset) {
  std::array<uint64_t, kMaxHidden / kFp4Block> row;
  std::array<uint8_t, kMaxHidden / kFp4Block> scales{};
  const int blocks = values / kFp4Block;
  for (int block = 0; block < blocks; ++block) {
    uint32_t pairs[kFp4Block / 2];
    std::memcpy(pairs, from + block * sizeof pairs, sizeof pairs);
    const Fp4Block cast = CastToFp4(pairs, global, ToFp8);
    row[block] = cast.values;
    scales[block] = cast.scale;
  }
  for (const Term& place : to) {
    if (place.row == nullptr) continue;
    std::memcpy(place.row, row.data(), values / 2);
    std::memcpy(place.row + scales_offset, scales.data(), AlignUp(blocks, sizeof(uint32_t)));
  }
}

void GatherRows(std::span<const Term> from, int bytes, std::byte* to, uint64_t stride) {
  for (const Term& term : from) {
    std::memcpy(to, term.row, bytes);
    to += stride;
  }
}

void SumRows(std::span<const Term> from, int first, int values, std::byte* to) {
  for (const int end = first + values; first < end; first += kSumValues) {
    SumColumns(from, first, std::min(kSumValues, end - first), reinterpret_cast<uint16_t*>(to));
  }
}

void Eight::Add(float weight, const Unit& values) { AddEight(sums, weight, values); }

Unit Eight::Rounded() const {
  std::array<uint16_t, 8> values;
  for (int i = 0; i < 8; ++i) values[i] = ToBf16(sums[i]);
  return std::bit_cast<Unit>(values);
}

low_latency::Cast CastUnit(const std::byte* row, int unit, int values, bool pow2) {
  constexpr int kValues = sizeof(Unit);
  const auto* from = reinterpret_cast<const uint16_t*>(row);
  const int first = unit * kValues;
  const auto scale = [&](int block) {
    const int start = std::min(block * kScaleBlock, values);
    return ScaleOf(from + start, std::min(kScaleBlock, values - start), pow2);
  };
  const float factor = scale(first / kScaleBlock).factor;
  std::array<uint16_t, kValues> own{};
  if (first < values) std::copy_n(from + first, std::min(kValues, values - first), own.begin());
  std::array<uint8_t, kValues> bytes;
  for (int i = 0; i < kValues; ++i) bytes[i] = ToFp8(FromBf16(own[i]) * factor);
  low_latency::Cast cast{std::bit_cast<Unit>(bytes)};
  for (int i = 0; i < 4 && unit % kPieceUnits == 0; ++i) {
    cast.scales.words[i] = BitCast<uint32_t>(scale(first / kScaleBlock + i).scale);
  }
  return cast;
}

}  // namespace expertd::cpu
