#pragma once

#include "tests/operations/call.h"

namespace expertd::test {

class Dispatch final : public Call {
 public:
  /// With `routed`, it reuses that dispatch's handle; `batch` then has the same ids.
  Dispatch(Rank& rank, reference::Batch batch, const Options& options = {},
           const Dispatch* routed = nullptr);

  /// A test may change them before it issues the call.
  expertd_dispatch_args& args() { return args_; }
  const expertd_dispatch_args& args() const { return args_; }
  uint64_t handle_bytes() const { return handle_bytes_; }

  /// Runs expertd_count() in place of the dispatch, and verifies the counts.
  absl::Status Count();

 private:
  void AddInputs();
  void AddOutputs();
  void StageIds();
  reference::DispatchOutputs FoundCounts() const;

  const void* x() const override { return args_.x; }
  absl::Status Stage() override;
  absl::Status Submit(expertd_phase phase) override;
  absl::Status Check() override;
  absl::Status CheckFailed() override;

  expertd_dispatch_args args_;
  uint64_t handle_bytes_ = 0;
  /// Bytes from row to row of `x`, and words from row to row and word to word of `x_scales`.
  int64_t x_pitch_ = 0;
  int64_t scale_row_pitch_ = 0;
  int64_t scale_word_pitch_ = 1;
};

}  // namespace expertd::test
