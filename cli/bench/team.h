// How the bench's processes agree with each other, apart from the product that they measure.
#pragma once

#include <memory>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace expertd::cli {

/// Memory that the parent creates before it forks one worker for each rank. A worker sleeps while
/// it waits here, so it takes no core from one that is being timed.
class Team {
 public:
  static absl::StatusOr<Team> Create(int ranks);

  /// Each waits for all ranks to make the same call. After Interrupt(), all ranks get Cancelled
  /// from the same call, so none is left alone in an operation.
  absl::Status Meet() const;
  absl::StatusOr<double> Max(int rank, double value) const;
  absl::StatusOr<double> Sum(int rank, double value) const;

  /// A signal handler may call it.
  void Interrupt() const;

  /// Says that a rank will not come again, and ends every wait. The first failure is kept.
  void Fail(const absl::Status& status) const;
  absl::StatusCode failure_code() const;
  /// For the parent, once the workers have ended.
  absl::Status failure() const;

 private:
  struct Shared;

  Team(std::shared_ptr<Shared> shared, int ranks) : shared_(std::move(shared)), ranks_(ranks) {}

  /// The result lasts until this rank's next wait.
  absl::StatusOr<std::span<const double>> Gather(int rank, double value) const;

  std::shared_ptr<Shared> shared_;
  int ranks_;
};

}  // namespace expertd::cli
