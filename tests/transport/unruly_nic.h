#pragma once

#include <array>
#include <atomic>
#include <functional>

#include "daemon/transport/common/topology.h"
#include "daemon/transport/proxy/nic.h"

namespace expertd::test {

/// What a test does to a network. It outlives the NICs.
struct Mischief {
  /// Delays writes and their tags, each on its own, so that they overtake one another.
  bool reorders = false;
  /// Keeps the writes of each stripe in order, as a reliable connection does, and takes plain ones.
  bool ordered = false;
  /// Whether there is no path at all from a rank to a peer on a stripe.
  std::function<bool(int rank, int peer, int stripe)> is_cut = [](int, int, int) { return false; };
  /// Nothing that is sent to this rank leaves while it is named here.
  std::atomic<int> stalled_peer = -1;
  /// The same for all that this rank sends.
  std::atomic<int> stalled_source = -1;
  /// How many writes have left before an earlier one to the same peer, or have been held back while
  /// those of other stripes could.
  std::atomic<uint64_t> overtakings = 0;
  std::atomic<uint64_t> tags = 0;
  std::array<std::atomic<uint64_t>, kMaxStripes> stripe_bytes{};
};

/// A real NIC that takes all the liberties of nic.h.
std::unique_ptr<proxy::Nic> MakeUnruly(std::unique_ptr<proxy::Nic> nic, int channels,
                                       Mischief& mischief, int rank, int stripe);

}  // namespace expertd::test
