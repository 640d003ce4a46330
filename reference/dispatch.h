// What a dispatch delivers, as expertd.h specifies it.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "reference/batch.h"

namespace expertd::reference {

/// A used row of a rank's output.
struct Delivery {
  /// Its index in `out`, counted across experts in the expert layout.
  int64_t row;
  int source;
  int token;
  /// The local expert; 0 in the token layout.
  int expert;
};

/// Consecutive used rows: `count` of them from `row` on, the first being deliveries[`delivery`].
struct RowRun {
  int64_t row;
  int64_t delivery;
  int64_t count;
};

/// What one rank receives.
struct Plan {
  /// In order of row.
  std::vector<Delivery> deliveries;
  /// The same rows, for copying them between a sparse buffer and a packed one.
  std::vector<RowRun> runs;
  std::vector<int32_t> expert_counts;
  std::vector<int32_t> source_counts;
  /// Empty in the expert layout.
  std::vector<int32_t> expert_ends;
  /// The least that the dispatch needs; 0 in the expert layout.
  int capacity = 0;
};

Plan MakePlan(const Batch& batch, int rank);

/// Rows in a rank's `out`, used or not. The expert layout ignores `capacity`.
int64_t OutputRows(const Batch& batch, int rank, int capacity);
/// The size of a rank's `out_scales`.
int64_t OutputScaleBytes(const Batch& batch, int rank, int capacity, expertd_scale_layout layout);

/// Host copies of a dispatch's outputs, named as in expertd_dispatch_args. Null ones are skipped.
struct DispatchOutputs {
  int capacity = 0;
  const void* out = nullptr;
  /// `out` holds only the used rows, one after the other. The other outputs are always whole.
  bool packed = false;
  const void* out_scales = nullptr;
  expertd_scale_layout scale_layout = EXPERTD_SCALES_BY_ROW;
  const void* out_ids = nullptr;
  expertd_id_type id_type = EXPERTD_IDS_INT32;
  const float* out_weights = nullptr;
  const int32_t* out_tokens = nullptr;
  const int32_t* expert_counts = nullptr;
  const int32_t* source_counts = nullptr;
  /// The byte that the outputs were filled with. If given, unused rows must still hold it.
  std::optional<uint8_t> poison;
  const int32_t* expert_ends = nullptr;
  expertd_padding padding = EXPERTD_PADDING_NONE;
  /// Whether the outputs were staged, which may change some unused rows.
  bool staged = false;
};

/// Compares every value with the reference. An error describes the first difference.
absl::Status CheckDispatch(const Batch& batch, int rank, const DispatchOutputs& outputs);

}  // namespace expertd::reference
