// Writing to a peer's window and signalling it, the same for ranks of this node and of others.
#pragma once

#include "kernels/protocol/port.h"

namespace expertd {

/// The port of a group that lies on one node, which nothing calls.
struct NoPort {
  template <class... Arguments>
  EXPERTD_HD static Revocation Put(const Arguments&...) {
    return {};
  }
  template <class... Arguments>
  EXPERTD_HD static Revocation Raise(const Arguments&...) {
    return {};
  }
  EXPERTD_HD static uint64_t ReadSignal(const View&, int, int, int) { return 0; }
};

/// A slot or a pipe's place that this rank fills for `peer`.
struct Mailbox {
  int peer;
  /// Its offset in the peer's window.
  uint64_t there;
  /// Where its contents wait for their put, in this rank's window, if the peer is on another node.
  uint64_t staged;

  /// Where to write.
  EXPERTD_HD std::byte* address(const View& view) const {
    return view.is_local(peer) ? view.window(peer) + there : view.window(view.rank) + staged;
  }
};

/// Puts `bytes` from `from` in this window to `to` in that of a rank of another node.
template <class Team, class Port>
EXPERTD_COLD Revocation Ship(Team team, Port& port, const View& view, Put put) {
  Revocation given_up;
  EXPERTD_ROLLED
  for (uint64_t done = 0; done < put.bytes && !given_up; done += kMaxPutBytes) {
    const uint64_t bytes = Min(uint64_t{kMaxPutBytes}, put.bytes - done);
    given_up = port.Put(team, view, Put{put.lane, put.peer, put.to + done, put.from + done, bytes});
  }
  return given_up;
}

/// Raises this rank's signal at `put.peer`, ordered after all earlier writes and puts to that peer.
/// If the peer is on another node and `put` has bytes, `put` is shipped first. Only one thread at a
/// time may raise a given signal.
template <class Team, class Port>
EXPERTD_HD Revocation DeliverInline(Team& team, Port& port, const View& view, const Put& put,
                                    Signal kind, uint64_t value) {
  uint64_t& last = view.control(view.rank).signalled[SignalIndex(put.lane, kind, put.peer)];
  const Raise raise{put.lane, put.peer, SignalIndex(put.lane, kind, view.rank), value,
                    value - LoadRelaxed<Scope::kGpu>(last)};
  StoreRelaxed<Scope::kGpu>(last, value);
  if (view.is_local(put.peer)) {
    StoreRelease(view.control(put.peer).signals[raise.index], value);
    return {};
  }
  if constexpr (requires { port.PutAndRaise(team, view, put, raise); }) {
    if (put.bytes != 0 && put.bytes <= kMaxPutBytes)
      return port.PutAndRaise(team, view, put, raise);
  }
  const Revocation given_up = Ship(team, port, view, put);
  return given_up ? given_up : port.Raise(team, view, raise);
}

/// DeliverInline() for all but the one call whose latency counts.
template <class Team, class Port>
EXPERTD_COLD Revocation Deliver(Team team, Port& port, const View& view, Put put, Signal kind,
                                uint64_t value) {
  return DeliverInline(team, port, view, put, kind, value);
}

/// Reads a signal from `source`, with acquire order.
template <class Port>
EXPERTD_HD uint64_t LoadSignal(Port& port, const View& view, int lane, Signal kind, int source) {
  const int index = SignalIndex(lane, kind, source);
  return view.is_local(source) ? LoadAcquire(view.control(view.rank).signals[index])
                               : port.ReadSignal(view, lane, source, index);
}

}  // namespace expertd
