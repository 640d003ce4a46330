#include "tests/operations/sparse_rows.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace expertd::test {

absl::StatusOr<SparseRows> SparseRows::Take(Rank& rank, int lane, Memory memory, int64_t rows,
                                            int64_t row_bytes) {
  EXPERTD_ASSIGN_OR_RETURN(Mapping taken, rank.Take(memory, (rows + 1) * row_bytes));
  return SparseRows(rank, lane, std::move(taken), row_bytes);
}

absl::Status SparseRows::Write(std::span<const reference::RowRun> runs, const void* packed,
                               uint8_t filler) {
  // Runs ascend, so one that starts on the last one's guard overwrites it.
  std::vector<uint8_t> rows;
  for (const reference::RowRun& run : runs) {
    rows.assign((run.count + 1) * row_bytes_, filler);
    if (packed != nullptr) {
      std::copy_n(static_cast<const uint8_t*>(packed) + run.delivery * row_bytes_,
                  run.count * row_bytes_, rows.data());
    }
    EXPERTD_RETURN_IF_ERROR(
        rank_.Copy(memory_.get() + run.row * row_bytes_, rows.data(), rows.size(), lane_));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint8_t>> SparseRows::Read(
    std::span<const reference::RowRun> runs,
    const std::function<std::optional<uint8_t>(int64_t row)>& guard_byte) {
  const int64_t used = runs.empty() ? 0 : runs.back().delivery + runs.back().count;
  std::vector<uint8_t> packed((used + 1) * row_bytes_);
  for (size_t i = 0; i < runs.size(); ++i) {
    const reference::RowRun& run = runs[i];
    uint8_t* rows = &packed[run.delivery * row_bytes_];
    EXPERTD_RETURN_IF_ERROR(rank_.Copy(rows, memory_.get() + run.row * row_bytes_,
                                       (run.count + 1) * row_bytes_, lane_));
    if (i + 1 < runs.size() && runs[i + 1].row == run.row + run.count) continue;
    const std::span guard(rows + run.count * row_bytes_, row_bytes_);
    const std::optional<uint8_t> wanted = guard_byte(run.row + run.count);
    if (wanted && std::ranges::count(guard, *wanted) != row_bytes_) {
      return absl::DataLossError(
          absl::StrFormat("unused row %d is not all 0x%02x", run.row + run.count, *wanted));
    }
  }
  return packed;
}

}  // namespace expertd::test
