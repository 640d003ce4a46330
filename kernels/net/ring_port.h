#pragma once

#include "base/futex.h"
#include "kernels/protocol/port.h"

namespace expertd {

/// Where the proxy raises a signal from another node. In host memory that takes one store, which
/// cannot tear and needs no turn on the GPU.
EXPERTD_HD uint64_t& ProxySignal(Board& board, int index) {
  static_assert(kRings * NetRing::kSignals >= kSignals);
  return board.rings[index % kRings].signals[index / kRings];
}

/// A host thread calls this after posting an entry. The proxy also exchanges `asleep` before it
/// last checks the ring, so no wake-up is lost. A GPU cannot wake the proxy, which then polls.
inline void WakeProxy(Board& board, int ring) {
  if (std::atomic_ref(board.rings[ring].asleep).exchange(0) == 0) return;
  AddRelease(board.rings[0].bell, 1);
  WakeSleepers(board.rings[0].bell);
}

/// The port of the transports that proxy threads drive. It has no state outside window and board.
struct RingPort {
  template <class Team>
  EXPERTD_HD static Revocation Put(Team& team, const View& view, const expertd::Put& put) {
    uint64_t number = 0;
    return Post(team, view, put.lane, RingFor(put.lane, put.peer), {EntryFor(put)}, number);
  }

  template <class Team>
  EXPERTD_HD static Revocation Raise(Team& team, const View& view, const expertd::Raise& raise) {
    uint64_t number = 0;
    return Post(team, view, raise.lane, RingFor(raise.lane, raise.peer), {EntryFor(raise)}, number);
  }

  template <class Team>
  EXPERTD_HD static Revocation PutAndRaise(Team& team, const View& view, const expertd::Put& put,
                                           const expertd::Raise& raise) {
    uint64_t number = 0;
    return Post(team, view, put.lane, RingFor(put.lane, put.peer), {EntryFor(put), EntryFor(raise)},
                number);
  }

  EXPERTD_HD static bool SignalsAreOnGpu() { return false; }
  EXPERTD_HD static uint64_t ReadSignal(const View& view, int, int, int index) {
    return LoadAcquire(ProxySignal(*view.board, index));
  }

  /// Posts a quiet to every ring: a proxy thread drains several, and a quiet fences only its own.
  template <class Team>
  EXPERTD_HD static Revocation Quiet(Team& team, const View& view, int lane) {
    uint64_t numbers[kRings] = {};
    Revocation given_up;
    EXPERTD_ROLLED
    for (int ring = 0; ring < kRings && !given_up; ++ring) {
      given_up = Post(team, view, lane, ring, {RingEntry{.op = RingOp::kQuiet}}, numbers[ring]);
    }
    EXPERTD_ROLLED
    for (int ring = 0; ring < kRings && !given_up; ++ring) {
      given_up = Await(team, view, lane, -1, [&] {
        return LoadAcquire(view.board->rings[ring].quieted) > numbers[ring];
      });
    }
    return given_up;
  }

 private:
  EXPERTD_HD static RingEntry EntryFor(const expertd::Put& put) {
    return {put.to, put.from, static_cast<uint32_t>(put.bytes), static_cast<uint16_t>(put.peer),
            RingOp::kPut};
  }
  EXPERTD_HD static RingEntry EntryFor(const expertd::Raise& raise) {
    return {static_cast<uint64_t>(raise.index), raise.value, 0, static_cast<uint16_t>(raise.peer),
            RingOp::kSignal};
  }

  /// Returns where the entry's number goes.
  EXPERTD_HD static uint64_t& Fill(NetRing& ring, uint64_t number, const RingEntry& entry) {
    RingEntry& place = ring.entries[number % NetRing::kEntries];
    place.to = entry.to;
    place.from = entry.from;
    place.bytes = entry.bytes;
    place.peer = entry.peer;
    place.op = entry.op;
    return place.number;
  }

  /// Posts one entry or two, and sets `number` to that of the last.
  template <class Team, int kCount>
  EXPERTD_HD static Revocation Post(Team& team, const View& view, int lane, int index,
                                    const RingEntry (&entries)[kCount], uint64_t& number) {
    RingCursor& cursor = view.control(view.rank).ring_cursors[index];
    NetRing& ring = view.board->rings[index];
    number = AddRelaxed<Scope::kGpu>(cursor.reserved, kCount) + kCount - 1;
    if (EXPERTD_RARELY(number >= LoadAcquire<Scope::kGpu>(cursor.taken) + NetRing::kEntries)) {
      uint64_t taken = 0;
      const Revocation given_up = Await(team, view, lane, -1, [&] {
        taken = LoadAcquire(ring.taken);
        return number < taken + NetRing::kEntries;
      });
      if (given_up) return given_up;
      StoreRelease<Scope::kGpu>(cursor.taken, taken);
    }
    if constexpr (kCount == 1) {
      StoreRelease(Fill(ring, number, entries[0]), number + 1);
    } else {
      StoreBothRelease(Fill(ring, number - 1, entries[0]), number, Fill(ring, number, entries[1]),
                       number + 1);
    }
#ifndef __CUDA_ARCH__
    WakeProxy(*view.board, index);
#endif
    return {};
  }
};

}  // namespace expertd
