// Where things lie in a window: control words, then slots, then the heap.
#pragma once

#include "kernels/protocol/board.h"

namespace expertd {

/// Steps alternate between two sets of slots. A rank raises its flag for step n + 1 only when it
/// has read all of step n, so that flag is the credit which frees the slots for step n + 2.
constexpr int kDepth = 2;

/// What the blocks of one kernel add to a counter in all, however many they are.
constexpr uint64_t kWhole = kMaxSms;

/// One block's part of kWhole.
EXPERTD_HD uint64_t ShareOfWhole(int block, int blocks) {
  return block == 0 ? kWhole - (blocks - 1) : 1;
}

/// The value of a flag once the publication of `step` is complete.
EXPERTD_HD constexpr uint64_t FlagAfter(uint64_t step) { return (step / kDepth + 1) * kWhole; }

/// The way from a worker's stream to the persistent kernel of one lane. See doorbell.h.
struct Doorbell {
  static constexpr int kWords = sizeof(Command) / sizeof(uint32_t);
  static constexpr int kGenerationBits = 48;

  /// The generation of the kernel that serves the next command, and above it the low bits of how
  /// many commands have been rung.
  alignas(128) uint64_t bell;
  /// The kernel of generation n waits for this to reach n.
  alignas(128) uint64_t wake;
  /// Grows by kWhole with each command served.
  alignas(128) uint64_t done;
  /// Each word is four bytes of the command under a tag that names the ring it belongs to.
  alignas(128) uint64_t command[kWords];
};

/// A lane's progress. Only its own rank touches it.
struct alignas(32) LaneState {
  /// The number of the next operation, which is what users see.
  uint64_t sequence;
  /// The number of the next step. An operation takes one step for each round.
  uint64_t step;
  /// Operations whose rows peers have read in place.
  uint64_t loans;
  /// Nonzero between the halves of a split call.
  uint64_t half_done;
};

struct LaneControl {
  LaneState state;
  /// Blocks that have finished the current command; see Finish().
  alignas(128) uint64_t finished;
  /// By source: grows by kWhole when its publication for a step of this parity is complete.
  alignas(128) uint64_t flags[kDepth][kMaxRanks];
  /// By source: 1 + the last step for which it has published combine weights.
  uint64_t weight_flags[kMaxRanks];
  /// By reader: grows by kWhole when it is done with rows that this rank lent in place.
  uint64_t credits[kMaxRanks];
  /// After a round of this parity: rows that the dispatch has sent to each expert and each rank.
  uint32_t sent[kDepth][kMaxExperts + kMaxRanks];
  Doorbell doorbell;
};

struct Control {
  /// Nonzero once any rank has given up a wait; see Revoke().
  alignas(128) uint64_t revocation;
  /// Failures that this rank has put on its board.
  alignas(128) uint64_t failures;
  /// By peer: how long this rank's operations have waited for it.
  alignas(128) uint64_t waited_ns[kMaxRanks];
  LaneControl lanes[kLanes];
};

constexpr uint64_t kControlBytes = AlignUp(sizeof(Control), 4096);
constexpr uint64_t kSlotAlignment = 256;
constexpr uint64_t kHeapAlignment = 256;
/// The allocation granularity of CUDA's virtual memory management.
constexpr uint64_t kWindowAlignment = uint64_t{2} << 20;

/// The same for every rank of a group. `slot_bytes` is a multiple of kSlotAlignment.
struct WindowLayout {
  int32_t ranks;
  uint64_t slot_bytes;
  uint64_t heap_bytes;

  /// The slot that only `source` writes. A rank's slot in its own window is its outbox.
  EXPERTD_HD uint64_t slot_offset(int lane, uint64_t step, int source) const {
    const int set = lane * kDepth + static_cast<int>(step % kDepth);
    return kControlBytes + static_cast<uint64_t>(set * ranks + source) * slot_bytes;
  }
  EXPERTD_HD uint64_t heap_offset() const { return slot_offset(kLanes, 0, 0); }
  EXPERTD_HD uint64_t bytes() const {
    return AlignUp(heap_offset() + heap_bytes, kWindowAlignment);
  }
};

/// A rank's view of its group, in the addresses of the process that runs its kernels.
struct View {
  /// All windows in order of rank, `window_bytes` apart.
  std::byte* windows;
  /// layout.bytes()
  uint64_t window_bytes;
  WindowLayout layout;
  int32_t rank;
  Board* board;

  EXPERTD_HD int ranks() const { return layout.ranks; }
  EXPERTD_HD std::byte* window(int of) const { return windows + of * window_bytes; }
  EXPERTD_HD std::byte* heap() const { return window(rank) + layout.heap_offset(); }
  EXPERTD_HD Control& control(int of) const { return *At<Control>(window(of), 0); }
};

}  // namespace expertd
