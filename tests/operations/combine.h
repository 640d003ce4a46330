#pragma once

#include "tests/operations/dispatch.h"

namespace expertd::test {

/// Its `x` is the reference's experts' output for the batch, with NaN in the unused rows.
class Combine final : public Call {
 public:
  /// With the dispatch's own batch and options.
  explicit Combine(const Dispatch& dispatch)
      : Combine(dispatch, dispatch.batch(), dispatch.options()) {}
  /// `batch` has the dispatch's ids; its seed and hidden size may differ.
  Combine(const Dispatch& dispatch, reference::Batch batch, const Options& options);

  /// A test may change them before it issues the call.
  expertd_combine_args& args() { return args_; }

 private:
  const void* x() const override { return args_.x; }
  absl::Status Stage() override;
  absl::Status Submit(expertd_phase phase) override;
  absl::Status Check() override;
  absl::Status CheckFailed() override;

  expertd_combine_args args_;
};

}  // namespace expertd::test
