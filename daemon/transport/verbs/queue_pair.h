// Connecting queue pairs.
#pragma once

#include "daemon/transport/verbs/adapter.h"

namespace expertd::verbs {

/// What an endpoint address says of a port.
struct Address {
  /// `first_packet`, the PSN, is random, so that no packet of an earlier connection is accepted.
  static Address Of(const Route& route);

  GidBytes gid;
  uint32_t first_packet;
  uint16_t lid;
  uint8_t mtu;
  uint8_t ethernet;
  uint32_t needs_grh;
};

ibv_ah_attr PathTo(const Route& route, const Address& peer);
/// An address handle for PathTo(). On RoCE, resolving the next hop can take the kernel a second.
absl::StatusOr<Owned<ibv_ah>> HandleTo(const Adapter& adapter, const Address& peer);

/// Not the maximum of 7, which Soft-RoCE takes to mean no limit.
constexpr uint8_t kRetries = 6;

/// The queue pair's retransmission timeout, as 4 µs times 2 to this power. Unless the route sets
/// it, the retries last as long as the group would wait for a link, but at most about 30 s.
uint8_t TimeoutExponent(const Route& route, const Board& board);

/// Takes a new RC queue pair to RTS. `number` is that of the peer's queue pair.
absl::Status Connect(const Adapter& adapter, ibv_qp* pair, const Address& own, const Address& peer,
                     uint32_t number, uint8_t timeout_exponent);
/// Takes a new UD queue pair to RTS.
absl::Status StartDatagrams(const Adapter& adapter, ibv_qp* pair, uint32_t queue_key);

}  // namespace expertd::verbs
