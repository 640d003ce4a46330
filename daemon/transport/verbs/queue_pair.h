// Connecting queue pairs.
#pragma once

#include "daemon/transport/verbs/adapter.h"

namespace expertd::verbs {

/// What an endpoint address says of a port.
struct Address {
  /// `first_packet` is random, so that no packet of an earlier connection is taken for a new one.
  static Address Of(const Route& route);

  GidBytes gid;
  uint32_t first_packet;
  uint16_t lid;
  uint8_t mtu;
  uint8_t ethernet;
  uint32_t needs_grh;
};

ibv_ah_attr PathTo(const Route& route, const Address& peer);
/// For the same path. On RoCE the kernel looks for the next hop, which can take a second.
absl::StatusOr<Owned<ibv_ah>> HandleTo(const Adapter& adapter, const Address& peer);

/// A packet is sent again after 4 µs times 2 to this power. Unless the route names it, the NIC
/// tries for as long as the group would wait for a link, but at most for about 30 s.
uint8_t TimeoutExponent(const Route& route, const Board& board);

/// Takes a new reliable queue pair to the state in which it sends. `number` is the peer's.
absl::Status Connect(const Adapter& adapter, ibv_qp* pair, const Address& own, const Address& peer,
                     uint32_t number, uint8_t timeout_exponent);
/// The same for one that sends datagrams.
absl::Status StartDatagrams(const Adapter& adapter, ibv_qp* pair, uint32_t queue_key);

}  // namespace expertd::verbs
