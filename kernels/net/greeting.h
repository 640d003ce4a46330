// The write with which a join proves a link.
#pragma once

#include "kernels/protocol/port.h"

namespace expertd {

/// The offsets are the same for every peer. Writing to a slot is safe: no operation begins before
/// all greetings have finished, and a slot's source rewrites it before anybody reads it.
struct Greeting {
  /// The largest MTU of InfiniBand and RoCE.
  static constexpr uint64_t kBytes = 4096;
  static_assert(kBytes <= kMinSlotBytes);

  static Greeting Of(const View& view) {
    return {view.layout.slot_offset(0, 0, view.rank), view.layout.network_end() - kBytes};
  }

  uint64_t to;
  uint64_t from;
};

}  // namespace expertd
