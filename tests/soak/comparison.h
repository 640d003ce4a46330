// What the host and the kernels of the soak test share.
#pragma once

#include <cstdint>

#include "kernels/abi/portable.h"
#include "kernels/cuda/kernels.h"

namespace expertd::test {

/// Memory is compared in these.
struct alignas(16) Word {
  uint64_t low;
  uint64_t high;
};

/// All buffers of one call, and two copies of them.
struct Piece {
  Word* live;
  /// With the inputs loaded and the outputs poisoned.
  const Word* before;
  /// As the run that the reference checked left them.
  const Word* after;
  uint32_t words;
  /// The words of the handle, which are not compared: it names the dispatch that filled it.
  uint32_t handle_begin;
  uint32_t handle_end;
};

constexpr int kMaxPieces = 9;

/// Counts the words of `live` that are not as in `after`, and then sets all to `before`.
struct Comparison {
  uint32_t number;
  int32_t count;
  Piece pieces[kMaxPieces];
};

/// What a rank's comparisons have found, in the device's memory.
struct Findings {
  uint32_t comparisons;
  uint32_t differences;
  /// One of those: its comparison's number, its piece and its word.
  uint32_t number;
  uint32_t piece;
  uint32_t word;
};

/// Advances `state`, and draws a delay of up to a millisecond. Most are a microsecond or two, and
/// each doubling is half as likely.
EXPERTD_HD uint32_t DrawDelayNs(uint64_t& state) {
  state = state * 6364136223846793005 + 1442695040888963407;
  uint32_t longest = 2048;
  for (int bit = 63; bit > 54 && (state >> bit & 1) != 0; --bit) longest *= 2;
  return static_cast<uint32_t>(state >> 32) % longest;
}

/// Takes a Comparison and a Findings*. It runs in any grid.
gpu::Kernel CompareKernel();
/// Takes a uint64_t*, the state of DrawDelayNs(). It runs as one block.
gpu::Kernel DelayKernel();

}  // namespace expertd::test
