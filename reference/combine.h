// What a combine takes and yields, as expertd.h specifies it.
#pragma once

#include "absl/status/status.h"
#include "reference/batch.h"

namespace expertd::reference {

// A combine may have another hidden size than its dispatch: change it in a copy of the batch.

/// The toy expert: multiplies each value by a gain of that expert's and column's own.
void RunExpert(int expert, std::span<Bf16> row);

/// The used rows of a rank's `x`, packed in the order of its Plan. Each is RunExpert() of the
/// token's Batch::Values(), with the rank as the expert in the token layout.
std::vector<Bf16> MakeExpertOutputs(const Batch& batch, int rank);
/// A rank's `x_weights`, up to its last used row.
std::vector<float> MakeXWeights(const Batch& batch, int rank);
/// A rank's `biases[which]`.
std::vector<Bf16> MakeBias(const Batch& batch, int rank, int which);

/// The `ids` and `weights` of a combine that goes without Batch::left_out. Every other token has
/// its ids in reverse. No token may name an expert twice.
struct GivenIds {
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

GivenIds MakeGivenIds(const Batch& batch, int rank);

/// Host copies of a combine's outputs, and which optional inputs it had.
struct CombineOutputs {
  const void* out = nullptr;
  /// Skipped if null.
  const float* out_weights = nullptr;
  bool weighted = false;
  bool biased[2] = {};
};

/// Compares every value with the reference, to the bit, but takes any NaN for any other. An error
/// describes the first difference.
absl::Status CheckCombine(const Batch& batch, int rank, const CombineOutputs& outputs);

}  // namespace expertd::reference
