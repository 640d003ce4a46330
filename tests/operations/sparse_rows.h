#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "reference/dispatch.h"
#include "tests/operations/rank.h"

namespace expertd::test {

/// A buffer of rows that is too large to mirror on the host. Only its used rows are touched, and
/// one guard row behind each run of them, so it can span gigabytes at little cost.
class SparseRows {
 public:
  /// Smaller buffers belong in a Block, which checks all their bytes.
  static constexpr int64_t kLeastBytes = 4 << 20;

  SparseRows(Rank& rank, int lane, Mapping memory, int64_t row_bytes)
      : rank_(rank), lane_(lane), memory_(std::move(memory)), row_bytes_(row_bytes) {}

  static absl::StatusOr<SparseRows> Take(Rank& rank, int lane, Memory memory, int64_t rows,
                                         int64_t row_bytes);

  void* address() const { return memory_.get(); }

  /// Sets the used rows from `packed`, or to `filler` if it is null, and the guards to `filler`.
  absl::Status Write(std::span<const reference::RowRun> runs, const void* packed, uint8_t filler);
  /// The used rows, packed. Fails unless each guard is made of guard_byte(row), where that has one.
  absl::StatusOr<std::vector<uint8_t>> Read(
      std::span<const reference::RowRun> runs,
      const std::function<std::optional<uint8_t>(int64_t row)>& guard_byte);

 private:
  Rank& rank_;
  int lane_;
  Mapping memory_;
  int64_t row_bytes_;
};

}  // namespace expertd::test
