#pragma once

#include "kernels/abi/fault.h"
#include "kernels/abi/records.h"
#include "kernels/abi/ring.h"

namespace expertd {

/// Makes every wait of a rank give up.
enum class Abort : uint64_t { kNone, kCancelled, kEngineLost, kMasked };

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
    /// 1 + the rank that this rank is awaiting in a slow wait, or 0.
    uint64_t waiting_for;
    /// How long that wait has lasted. The value stops growing if the waiting rank is stopped.
    uint64_t waited_ns;
    /// In a relayed group: the last operation whose sends are all posted, by PackProgress.
    uint64_t finished;
  };

  struct Entry {
    /// n + 1 once `failure` is the rank's failure number n.
    uint64_t number;
    Failure failure;
  };

  // Written by hosts.
  uint64_t timeout_ns;
  /// How much longer than the timeout a kernel waits, so that the watchdog judges first.
  uint64_t grace_ns;
  /// A Revocation with which a host breaks the group, or 0. Slow waits take it as their reason.
  uint64_t verdict;
  /// An Abort.
  uint64_t abort;
  /// One bit for each rank that will post nothing more. Under the policy `mask` kernels go on
  /// without such a rank, so a host sets that rank's `abort` before it sets this bit anywhere.
  uint64_t gone[kMaxRanks / 64];
  /// Nonzero while the engine wants its persistent kernels to park.
  uint64_t draining;
  /// Failures that have been reported to the worker.
  uint64_t failures_taken;
  /// How many ranks wait for a reset.
  uint64_t waiting;
  /// A bit for each doorbell that has been rung, set by NoteRinging(). The word is a futex. A reset
  /// keeps it, since a CUDA graph's replay rings without calling NoteRinging().
  uint64_t doorbells_used;
  /// Text that explains `verdict`, written before it. It need not end in a zero.
  char detail[256];

  /// The worker's heartbeat: a thread counts it up, and it is 0 without such a thread. No kernel
  /// reads this cache line.
  alignas(64) uint64_t pulse;

  // Written by kernels.
  alignas(64) Lane lanes[kLanes];
  /// By lane: the Ringing::ticket of the last command that has ended or is running to its end.
  uint64_t ended[kLanes];
  /// Failure n is in entry n % kFailures.
  Entry failures[kFailures];

  /// From kernels to the engine's proxy threads.
  NetRing rings[kRings];

  /// Between the engine and the supervisor. A reset leaves it alone.
  RecordsCopy copy;

  /// By lane: where a count puts the results for which the worker's host waits. These are plain
  /// outputs, but the kernels of worker and engine can both reach them with no copy.
  alignas(128) int32_t counts[kLanes][kMaxRanks + kMaxExperts];
};

constexpr uint64_t kBoardBytes = AlignUp(sizeof(Board), 4096);

}  // namespace expertd
