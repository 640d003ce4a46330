// The CPU's form of the row movers. kernels/protocol/block.h says what each does.
#pragma once

#include <span>

#include "kernels/low_latency/context.h"

namespace expertd::cpu {

void CopyRow(std::span<const Term> to, const std::byte* from, int bytes);
void CastRow(std::span<const Term> to, const std::byte* from, int values, bool pow2,
             int64_t scales_offset);
void CastRowToFp4(std::span<const Term> to, const std::byte* from, int values, float global,
                  int64_t scales_offset);
void GatherRows(std::span<const Term> from, int bytes, std::byte* to, uint64_t stride);
void SumRows(std::span<const Term> from, int first, int values, std::byte* to);

/// FP32 sums of a unit's eight BF16 values.
struct Eight {
  float sums[8] = {};

  void Add(float weight, const Unit& values);
  Unit Rounded() const;
};

low_latency::Cast CastUnit(const std::byte* row, int unit, int values, bool pow2);

}  // namespace expertd::cpu
