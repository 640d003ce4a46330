// What a rank may ask of the network. Sender and receiver both check.
#pragma once

#include "kernels/protocol/port.h"

namespace expertd::proxy {

/// Whether the bytes lie within one of `source`'s slots, or within its pipe.
inline bool MayWrite(const WindowLayout& layout, int source, uint64_t to, uint64_t bytes) {
  const auto within = [&](uint64_t start, uint64_t size) {
    return to - start < size && bytes <= size - (to - start);
  };
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int step = 0; step < kDepth; ++step) {
      if (within(layout.slot_offset(lane, step, source), layout.slot_bytes)) return true;
    }
  }
  return layout.pipe_depth != 0 &&
         within(layout.pipe_offset(source, 0),
                layout.pipe_depth * (kPipeHeaderBytes + layout.pipe_bytes));
}

inline bool MayRaise(int source, uint64_t index) {
  return index - SignalIndex(0, Signal{}, source) < uint64_t{kLanes} * kSignalKinds;
}

/// What is wrong with an entry of the rank's ring number `ring`, or null.
inline const char* Flaw(const View& view, int ring, const RingEntry& entry) {
  if (entry.op == RingOp::kQuiet) return nullptr;
  if (entry.op != RingOp::kPut && entry.op != RingOp::kSignal) return "an unknown operation";
  if (entry.peer >= view.ranks() || view.is_local(entry.peer)) return "no rank of another node";
  if (RingFor(ring / kRingsOfLane, entry.peer) != ring) return "a peer of another ring";
  if (entry.op == RingOp::kSignal) {
    return MayRaise(view.rank, entry.to) ? nullptr : "a signal that is not this rank's";
  }
  if (entry.bytes == 0 || (entry.to | entry.from | entry.bytes) % 16 != 0) {
    return "a put that is empty or not aligned";
  }
  const uint64_t end = view.layout.network_end();
  if (entry.from < kControlBytes || entry.from > end || entry.bytes > end - entry.from) {
    return "a put from outside the window's slots";
  }
  return MayWrite(view.layout, view.rank, entry.to, entry.bytes)
             ? nullptr
             : "a put to bytes that are not this rank's to write";
}

}  // namespace expertd::proxy
