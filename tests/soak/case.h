#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tests/operations/dispatch.h"
#include "tests/operations/graph.h"
#include "tests/operations/random.h"
#include "tests/soak/checker.h"

namespace expertd::test {

/// One rank's side of a few random dispatches and combines on one lane. The reference checks their
/// first run, and each later one is compared with that.
class Case {
 public:
  /// The operations follow from `seed` alone, which is the same on all ranks. `number` names the
  /// case in the checker's findings.
  Case(Checker& checker, uint32_t number, uint64_t seed, int lane);
  Case(const Case&) = delete;
  Case& operator=(const Case&) = delete;

  uint32_t number() const { return comparison_.number; }
  /// In the order in which they are issued.
  const std::vector<std::unique_ptr<Call>>& calls() const { return calls_; }
  /// The different batches among them.
  const std::vector<reference::Batch>& batches() const { return batches_; }
  /// One for each call, once the case is proven.
  std::span<const Piece> pieces() const { return std::span(comparison_.pieces, comparison_.count); }

  /// Runs the operations, checks them against the reference, and keeps their results. It leaves one
  /// comparison queued, which poisons the outputs again.
  absl::Status Prove();
  /// Queues the operations with their delays, and then a comparison.
  absl::Status Replay() const { return replay_(); }

  /// Where a difference lies that the checker has found in this case.
  std::string Describe(const Findings& findings) const;

 private:
  /// One call or half of one.
  struct Step {
    Call* call;
    expertd_phase phase;
    bool delayed;
  };

  void AddTrip(Dice& shared, Dice& own);
  absl::Status Issue();
  absl::StatusOr<const Word*> Snapshot(const Piece& piece);

  Checker& checker_;
  Rank& rank_;
  const int lane_;
  std::vector<reference::Batch> batches_;
  std::vector<std::unique_ptr<Call>> calls_;
  std::vector<Step> steps_;
  std::vector<Mapping> snapshots_;
  Comparison comparison_;
  Calls replay_;
};

}  // namespace expertd::test
