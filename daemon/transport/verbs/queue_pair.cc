#include "daemon/transport/verbs/queue_pair.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <random>

#include "daemon/transport/proxy/nic.h"

namespace expertd::verbs {
namespace {

/// NCCL's default. A longer timeout would stall a link too long over one lost packet.
constexpr uint8_t kMaxExponent = 20;
constexpr uint8_t kLeastExponent = 16;
constexpr std::chrono::nanoseconds kTimeoutUnit{4096};
/// After an RNR NAK the sender retries every 0.32 ms, until the proxy gives the link up.
constexpr uint8_t kNotReadyDelay = 10;
constexpr uint8_t kEndlessRetries = 7;

constexpr int kInitFields = IBV_QP_PKEY_INDEX | IBV_QP_PORT;

absl::Status Move(const Adapter& adapter, ibv_qp* pair, ibv_qp_attr attributes, ibv_qp_state state,
                  int fields, const char* what) {
  attributes.qp_state = state;
  attributes.pkey_index = static_cast<uint16_t>(adapter.route.pkey_index);
  attributes.port_num = static_cast<uint8_t>(adapter.route.port.number);
  errno = adapter.library->modify_qp(pair, &attributes, IBV_QP_STATE | fields);
  return errno == 0 ? absl::OkStatus() : LastError(what);
}

}  // namespace

ibv_ah_attr PathTo(const Route& route, const Address& peer) {
  constexpr int kSubnetBytes = 8;
  const bool same_subnet =
      std::equal(peer.gid.begin(), peer.gid.begin() + kSubnetBytes, route.gid.bytes.begin());
  return {.grh = {.dgid = std::bit_cast<ibv_gid>(peer.gid),
                  .sgid_index = static_cast<uint8_t>(route.gid.index),
                  .hop_limit = 255,
                  .traffic_class = static_cast<uint8_t>(route.traffic_class)},
          .dlid = peer.lid,
          .sl = static_cast<uint8_t>(route.service_level),
          .is_global = route.port.ethernet || !same_subnet || route.traffic_class != 0 ||
                       route.port.needs_grh || peer.needs_grh != 0,
          .port_num = static_cast<uint8_t>(route.port.number)};
}

Address Address::Of(const Route& route) {
  return {route.gid.bytes,     std::random_device()() & 0xffffff,
          route.port.lid,      route.port.mtu,
          route.port.ethernet, route.port.needs_grh};
}

absl::StatusOr<Owned<ibv_ah>> HandleTo(const Adapter& adapter, const Address& peer) {
  ibv_ah_attr path = PathTo(adapter.route, peer);
  return Own(adapter.library->create_ah(adapter.domain.get(), &path), adapter.library->destroy_ah,
             "find a route to the peer's NIC");
}

uint8_t TimeoutExponent(const Route& route, const Board& board) {
  if (route.timeout_exponent != 0) return static_cast<uint8_t>(route.timeout_exponent);
  const std::chrono::nanoseconds each_try = proxy::Patience(board) / (kRetries + 1);
  uint8_t exponent = kLeastExponent;
  while (exponent < kMaxExponent && kTimeoutUnit * (1 << exponent) < each_try) ++exponent;
  return exponent;
}

absl::Status Connect(const Adapter& adapter, ibv_qp* pair, const Address& own, const Address& peer,
                     uint32_t number, uint8_t timeout_exponent) {
  if (own.ethernet != peer.ethernet) {
    return absl::FailedPreconditionError(
        "one port is InfiniBand and the other RoCE; choose with --verbs-device");
  }
  const ibv_qp_attr attributes{.path_mtu = static_cast<ibv_mtu>(Min(own.mtu, peer.mtu)),
                               .rq_psn = peer.first_packet,
                               .sq_psn = own.first_packet,
                               .dest_qp_num = number,
                               .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                               .ah_attr = PathTo(adapter.route, peer),
                               .max_rd_atomic = 1,
                               .max_dest_rd_atomic = 1,
                               .min_rnr_timer = kNotReadyDelay,
                               .timeout = timeout_exponent,
                               .retry_cnt = kRetries,
                               .rnr_retry = kEndlessRetries};
  const auto move_to = [&](ibv_qp_state state, int fields, const char* what) {
    return Move(adapter, pair, attributes, state, fields, what);
  };
  EXPERTD_RETURN_IF_ERROR(
      move_to(IBV_QPS_INIT, kInitFields | IBV_QP_ACCESS_FLAGS, "set up a queue pair"));
  EXPERTD_RETURN_IF_ERROR(move_to(IBV_QPS_RTR,
                                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                                  "find a path to its GID (see --verbs-gid-index)"));
  return move_to(IBV_QPS_RTS,
                 IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                     IBV_QP_MAX_QP_RD_ATOMIC,
                 "start a queue pair");
}

absl::Status StartDatagrams(const Adapter& adapter, ibv_qp* pair, uint32_t queue_key) {
  const ibv_qp_attr attributes{.qkey = queue_key};
  EXPERTD_RETURN_IF_ERROR(Move(adapter, pair, attributes, IBV_QPS_INIT, kInitFields | IBV_QP_QKEY,
                               "set up a queue pair (see --verbs-pkey-index)"));
  EXPERTD_RETURN_IF_ERROR(Move(adapter, pair, attributes, IBV_QPS_RTR, 0, "start a queue pair"));
  return Move(adapter, pair, attributes, IBV_QPS_RTS, IBV_QP_SQ_PSN, "start a queue pair");
}

}  // namespace expertd::verbs
