#pragma once

#include "kernels/protocol/fault.h"

namespace expertd {

/// Makes every wait of a rank give up.
enum class Abort : uint64_t { kNone, kCancelled, kEngineLost };

/// An operation and its sequence number in one word, so that a reader never sees half of them.
EXPERTD_HD constexpr uint64_t PackProgress(Op op, uint64_t sequence) {
  return sequence << 8 | static_cast<uint8_t>(op);
}
constexpr Op ProgressOp(uint64_t progress) { return static_cast<Op>(progress & 0xff); }
constexpr uint64_t ProgressSequence(uint64_t progress) { return progress >> 8; }

/// A rank's page of host memory, mapped by its kernels, worker, engine and supervisor. Kernels read
/// it only in waits that have turned slow. All words are accessed through atomics.h, and zeros are
/// a valid start for all but `timeout_ns`.
struct Board {
  static constexpr int kFailures = 16;

  struct Lane {
    /// The last operation that this rank has published, by PackProgress; 0 before the first.
    uint64_t posted;
    /// 1 + a rank for which this one has waited long and still waits, or 0.
    uint64_t waiting_for;
  };

  struct Entry {
    /// n + 1 once `failure` is the rank's failure number n.
    uint64_t number;
    Failure failure;
  };

  // Written by hosts.
  uint64_t timeout_ns;
  /// An Abort.
  uint64_t abort;
  /// One bit for each rank that will post nothing more.
  uint64_t gone[kMaxRanks / 64];
  /// Nonzero while the engine wants its persistent kernels to park.
  uint64_t draining;
  /// Failures that have been reported to the worker.
  uint64_t failures_taken;

  // Written by kernels.
  alignas(64) Lane lanes[kLanes];
  /// Failure n is in entry n % kFailures.
  Entry failures[kFailures];
};

constexpr uint64_t kBoardBytes = 4096;
static_assert(sizeof(Board) <= kBoardBytes);

}  // namespace expertd
