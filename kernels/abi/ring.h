// The rings in host memory through which kernels ask the engine's proxy threads for puts.
#pragma once

#include "kernels/abi/limits.h"
#include "kernels/abi/portable.h"

namespace expertd {

constexpr int kRingsOfLane = 4;
constexpr int kRings = kLanes * kRingsOfLane;

/// All that a lane sends to one peer goes through one ring, and so stays in order.
EXPERTD_HD constexpr int RingFor(int lane, int peer) {
  return lane * kRingsOfLane + peer % kRingsOfLane;
}

enum class RingOp : uint16_t { kPut = 1, kSignal, kQuiet };

/// The worker can write a ring, so a proxy copies an entry before it checks it.
struct alignas(32) RingEntry {
  /// A put's offset in the peer's window, or a signal's index.
  uint64_t to;
  /// A put's offset in this window, or a signal's value.
  uint64_t from;
  uint32_t bytes;
  uint16_t peer;
  RingOp op;
  /// n + 1 once this is the ring's entry number n. It is stored last, with release order.
  uint64_t number;
};

struct NetRing {
  static constexpr uint64_t kEntries = 1024;
  static constexpr int kSignals = kMaxRanks;

  /// Entries that the proxy has read, whose places are free again.
  alignas(64) uint64_t taken;
  /// n + 1 once the quiet with the number n has ended: all earlier entries have arrived.
  uint64_t quieted;
  /// Nonzero while the ring's thread sleeps, or is about to. See WakeProxy().
  alignas(64) uint64_t asleep;
  /// The futex on which proxy threads sleep. Only the first ring's is used, for all rings.
  uint64_t bell;
  alignas(64) RingEntry entries[kEntries];
  /// The ring's share of the signals from other nodes. See ProxySignal().
  uint64_t signals[kSignals];
};

/// The kernels' side of a ring, in the window, where atomics are cheap.
struct RingCursor {
  alignas(128) uint64_t reserved;
  /// A cached value of NetRing::taken, which may be behind.
  uint64_t taken;
};

}  // namespace expertd
