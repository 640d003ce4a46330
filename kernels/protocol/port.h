// A Port is a transport as kernels see it. Any one thread may call
//
//   Revocation Put(team, view, const Put&)
//   Revocation Raise(team, view, const Raise&)
//   uint64_t ReadSignal(view, lane, source, index)
//   Revocation Quiet(team, view, lane)
//   bool SignalsAreOnGpu()             whether signals lie where all blocks can poll them cheaply
//
// and many threads may do so at once. A port may also offer PutAndRaise(team, view, put, raise),
// for one lane and peer, if that is cheaper than two calls. Every wait in these calls goes through
// Await(), and they return its reason for giving up. A call is "earlier" than another if it happens
// before it, as across a block barrier.
//
// What the protocol may rely on, and no more:
//
// - A put reads what was written before it, at any time until it has arrived.
// - Puts arrive in any order, even those to the same bytes, and not atomically.
// - A signal arrives behind all earlier puts of its lane to its peer. Later puts may overtake it.
// - Signals with one index arrive in order and atomically. A reader may miss intermediate values.
// - ReadSignal has acquire order: the calling GPU sees the puts that precede the signal.
// - Quiet returns when all earlier puts and signals of the rank, on both lanes, have arrived.
// - What is sent to a peer that cannot be reached is dropped, and holds up nothing else for long.
#pragma once

#include "kernels/protocol/wait.h"

namespace expertd {

/// Transports cut larger puts if they must.
constexpr uint64_t kMaxPutBytes = uint64_t{1} << 30;

/// Offsets in the windows. They and `bytes` are multiples of 16, and `bytes` is not 0.
struct Put {
  int32_t lane;
  int32_t peer;
  uint64_t to;
  uint64_t from;
  uint64_t bytes;
};

/// Raises the peer's Control::signals[index] to `value`, which is `rise` above the previous value.
/// A transport may store `value` or add `rise`. It may keep signals elsewhere, since only its own
/// ReadSignal reads them.
struct Raise {
  int32_t lane;
  int32_t peer;
  int32_t index;
  uint64_t value;
  uint64_t rise;
};

}  // namespace expertd
