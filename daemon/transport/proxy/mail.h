// The wire protocol between proxies. Each numbers its writes to a peer, and the peer acts on them
// in that order, however they arrive. A control message is a *note*, written to host memory. On an
// ordered channel payload has no number: the next numbered write of its stripe implies its arrival.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/abi/limits.h"
#include "kernels/abi/portable.h"

namespace expertd::proxy {

/// The most writes to one peer that it has not acknowledged.
constexpr uint64_t kInFlight = 128;
/// Numbers start just below 2^32, so that a bug that truncates one shows at once.
constexpr uint64_t kFirstNumber = (uint64_t{1} << 32) - kInFlight / 2;

struct Tag {
  static constexpr int kNumberBits = 19;
  /// An acknowledgement has no number of its own. It carries that of the first write not yet done.
  enum Kind : uint32_t { kPayload, kNote, kAcknowledgement, kNoteBehindPayload };

  uint32_t number : kNumberBits;
  uint32_t source : 10;
  Kind kind : 2;
  /// The source wants an acknowledgement of this write and all before it.
  uint32_t asks : 1;

  static Tag For(Kind kind, int source, uint64_t number, bool asks) {
    static_assert(kMaxRanks <= 1 << 10);
    return {static_cast<uint32_t>(number), static_cast<uint32_t>(source), kind, asks};
  }
  static Tag Of(uint32_t word) { return std::bit_cast<Tag>(word); }
  uint32_t word() const { return std::bit_cast<uint32_t>(*this); }

  /// Restores the 64-bit number from the tag's low bits, as the one closest to `near`.
  uint64_t Widen(uint64_t near) const {
    constexpr int kLost = 64 - kNumberBits;
    return near + (static_cast<int64_t>((uint64_t{number} - near) << kLost) >> kLost);
  }
};

struct Note {
  enum Kind : uint32_t { kNothing, kPut, kSignal, kFarewell };

  Kind kind;
  uint32_t bytes;
  /// A put's offset in the window, or a signal's index.
  uint64_t to;
  /// A put's offset in the bounce buffer, or a signal's value.
  uint64_t from;
  /// A piggybacked acknowledgement.
  uint64_t acknowledged;
};

/// Offsets in a proxy's host memory. The bounce buffers exist only where the NIC cannot reach the
/// window. Each place has one writer.
struct MailLayout {
  enum Way { kOut, kIn };

  int ranks;

  /// The size of each bounce buffer: one for each peer and way.
  uint64_t bounce_bytes() const {
    return std::clamp(std::bit_floor((64U << 20) / ranks), 128U << 10, 4U << 20);
  }

  uint64_t note(Way way, int peer, uint64_t number) const {
    return ((peer * 2 + way) * (kInFlight + 1) + number % kInFlight) * sizeof(Note);
  }
  /// Dummy bytes for a write that carries only a tag, as some NICs refuse an empty write.
  uint64_t blank(Way way, int peer) const { return note(way, peer, 0) + kInFlight * sizeof(Note); }
  uint64_t bounce(Way way, int peer) const {
    return AlignUp(note(kOut, ranks, 0), 4096) + (peer * 2 + way) * bounce_bytes();
  }
  uint64_t bytes(bool bounces) const { return bounce(kOut, bounces ? ranks : 0); }
};

}  // namespace expertd::proxy
