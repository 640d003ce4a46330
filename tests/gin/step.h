// One use of the port, as a kernel of its own.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/protocol/wait.h"

namespace expertd::test {

/// Each lane of each rank has a range to send from, and one for each source.
constexpr int kPieces = 400;
constexpr uint64_t kPieceBytes = 256;
constexpr uint64_t kRangeBytes = kPieces * kPieceBytes;
constexpr int kMaxStepRanks = 4;

/// In the window of `source` itself, this is what it sends.
EXPERTD_HD uint64_t RangeOf(int lane, int source) {
  return kControlBytes + (source * kLanes + lane) * kRangeBytes;
}

EXPERTD_HD uint64_t WordOf(uint64_t round, int lane, int source, uint64_t index) {
  return round << 40 | static_cast<uint64_t>(source * kLanes + lane + 1) << 32 | index;
}

struct Step {
  enum class Kind {
    /// Fills the range, and puts its first `pieces` from many threads at once.
    kPut,
    /// Raises the signal from `round` - 1 to `round`.
    kRaise,
    /// Waits for that signal, and at once compares `pieces` of the range.
    kReceive,
    kQuiet,
  };

  Kind kind;
  int lane = 0;
  /// One block runs for each bit.
  uint32_t peers = 1;
  int pieces = kPieces;
  uint64_t round = 1;
};

struct StepResult {
  uint64_t revocation;
  uint64_t wrong_words;
};

/// Takes a View, a GinPort, a Step and the address of a zeroed StepResult. It runs as
/// kMaxStepRanks blocks.
gpu::Kernel StepKernel();

}  // namespace expertd::test
