#pragma once

#include "reference/combine.h"
#include "reference/dispatch.h"
#include "tests/protocol/local_group.h"

namespace expertd::test {

struct TripOptions {
  bool in_window = false;
  bool weighted = true;
  /// Biases, and outside the expert layout `x_weights`.
  bool extras = false;
  ScaleLayout scale_layout = ScaleLayout::kByRow;
  /// Only the expanded layout takes it.
  Padding padding = Padding::kNone;
  int least_capacity = 0;
};

/// One rank's buffers and commands for a batch's way to the experts and back.
class Trip {
 public:
  Trip(LocalRank& rank, const reference::Batch& batch, const TripOptions& options = {});

  Command dispatch{};
  Command combine{};

  /// Rows that this rank receives.
  const reference::Plan& plan() const { return plan_; }
  /// A step that is received again may have written to rows that it does not use in the end.
  enum class Unused { kUntouched, kAnything };
  absl::Status CheckDispatch(Unused unused = Unused::kUntouched) const;
  absl::Status CheckCombine() const;
  /// Both operations, as one call each or as two, with every result checked.
  void RunAndCheck(bool split = false);

 private:
  void PrepareDispatch();
  void PrepareCombine();
  void AllocateOutput(Command& command, Buffer buffer);
  template <class T>
  void Upload(Command& command, Buffer buffer, const std::vector<T>& values);

  LocalRank& rank_;
  const reference::Batch& batch_;
  const TripOptions options_;
  const reference::Plan plan_;
};

inline Command InPhase(Command command, Phase phase) {
  command.phase = phase;
  return command;
}

}  // namespace expertd::test
