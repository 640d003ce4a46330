// The stand-in's UD queue pairs. They carry only an immediate, and lose what finds no room.
#include <algorithm>
#include <cerrno>
#include <random>

#include "tests/mlx5/model/context.h"

namespace expertd::test::mlx5 {
namespace {

struct DatagramPair : ibv_qp {
  Cable cable;
  uint32_t queue_key = 0;
  /// The ids of the receives that are posted.
  std::deque<uint64_t> receives;
};

/// It serves one queue pair.
struct DatagramCompletions : ibv_cq {
  DatagramPair* pair = nullptr;
  std::deque<ibv_wc> entries;
};

struct Datagram {
  uint32_t queue_key;
  uint32_t immediate;
};

DatagramCompletions& CompletionsOf(ibv_cq* queue) {
  return *static_cast<DatagramCompletions*>(queue);
}

int PostDatagram(ibv_qp* sender, ibv_send_wr* request, ibv_send_wr**) {
  if (sender->state != IBV_QPS_RTS || request->opcode != IBV_WR_SEND_WITH_IMM) {
    Violation("a datagram has no immediate, or its queue pair is not ready");
  }
  if (Context& context = Context::Of(sender->context); context.datagrams_to_lose > 0) {
    --context.datagrams_to_lose;
  } else {
    const auto& [handle, number, queue_key] = request->wr.ud;
    const Datagram datagram{queue_key, request->imm_data};
    static_cast<DatagramPair*>(sender)->cable.SendTo(
        {static_cast<AddressHandle*>(handle)->nic, number}, std::as_bytes(std::span(&datagram, 1)));
  }
  CompletionsOf(sender->send_cq).entries.push_back({.wr_id = request->wr_id});
  return 0;
}

int PostDatagramReceive(ibv_qp* pair, ibv_recv_wr* request, ibv_recv_wr**) {
  static_cast<DatagramPair*>(pair)->receives.push_back(request->wr_id);
  return 0;
}

int PollDatagrams(ibv_cq* queue, int most, ibv_wc* polled) {
  DatagramPair& pair = *CompletionsOf(queue).pair;
  std::deque<ibv_wc>& entries = CompletionsOf(queue).entries;
  Datagram datagram{};
  while (!pair.cable.Receive(std::as_writable_bytes(std::span(&datagram, 1))).empty()) {
    if (pair.receives.empty() || datagram.queue_key != pair.queue_key) continue;
    entries.push_back({.wr_id = pair.receives.front(), .opcode = IBV_WC_RECV});
    entries.back().imm_data = datagram.immediate;
    pair.receives.pop_front();
  }
  const int count = std::min(most, static_cast<int>(entries.size()));
  std::copy_n(entries.begin(), count, polled);
  entries.erase(entries.begin(), entries.begin() + count);
  return count;
}

}  // namespace

extern "C" {

ibv_cq* ibv_create_cq(ibv_context* context, int, void*, ibv_comp_channel*, int) {
  context->ops.poll_cq = PollDatagrams;
  return new DatagramCompletions{{context}};
}

int ibv_destroy_cq(ibv_cq* queue) {
  if (CompletionsOf(queue).pair != nullptr) Violation("a completion queue goes before its pair");
  delete &CompletionsOf(queue);
  return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  errno = EOPNOTSUPP;
  if (shape->qp_type != IBV_QPT_UD || shape->send_cq != shape->recv_cq) return nullptr;
  Context& context = Context::Of(domain->context);
  // The top bit keeps its socket's name apart from those of reliable connections.
  const uint32_t number = std::random_device()() | 1U << 31;
  std::optional<Cable> cable = Cable::Open({context.nic.address(), number}, context.nic.rail());
  if (!cable) return nullptr;
  context.ops.post_send = PostDatagram;
  context.ops.post_recv = PostDatagramReceive;
  return CompletionsOf(shape->send_cq).pair = new DatagramPair{{.context = &context,
                                                                .send_cq = shape->send_cq,
                                                                .recv_cq = shape->recv_cq,
                                                                .qp_num = number},
                                                               *std::move(cable)};
}

int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* attributes, int fields) {
  if (attributes->qp_state != pair->state + 1) Violation("a queue pair skips a state");
  if (attributes->pkey_index != Context::Of(pair->context).partition) return EINVAL;
  if ((fields & IBV_QP_QKEY) != 0) static_cast<DatagramPair*>(pair)->queue_key = attributes->qkey;
  pair->state = attributes->qp_state;
  return 0;
}

int ibv_destroy_qp(ibv_qp* pair) {
  CompletionsOf(pair->send_cq).pair = nullptr;
  delete static_cast<DatagramPair*>(pair);
  return 0;
}

}  // extern "C"
}  // namespace expertd::test::mlx5
