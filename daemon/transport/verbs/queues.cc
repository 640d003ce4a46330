#include "daemon/transport/verbs/queues.h"

#include <endian.h>
#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_format.h"

namespace expertd::verbs {
namespace {

constexpr size_t kSendDepth = 128;
constexpr int kReceiveDepth = 2048;
/// The limit over all peers. Each write can fail, and the completion queue must hold all errors.
constexpr size_t kMaxInFlight = 8192;
constexpr int kBatch = 64;
/// Enough for a note.
constexpr uint32_t kInlineBytes = 32;

/// A send's wr_id has its peer, and above that how many writes its completion stands for.
constexpr uint64_t kReceiveId = ~uint64_t{0};
constexpr int kCountShift = 32;

}  // namespace

absl::Status Queues::Open() {
  ibv_context* context = adapter_.context.get();
  EXPERTD_ASSIGN_OR_RETURN(notices_,
                           Own(library_.create_comp_channel(context), library_.destroy_comp_channel,
                               "make a completion channel"));
  if (fcntl(fd(), F_SETFL, O_NONBLOCK) != 0) return LastError("set up a completion channel");
  EXPERTD_ASSIGN_OR_RETURN(
      completions_,
      Own(library_.create_cq(context, kReceiveDepth + kMaxInFlight, nullptr, notices_.get(), 0),
          library_.destroy_cq, "make a completion queue"));
  ibv_srq_init_attr shape{.attr = {.max_wr = kReceiveDepth, .max_sge = 1}};
  EXPERTD_ASSIGN_OR_RETURN(receives_, Own(library_.create_srq(adapter_.domain.get(), &shape),
                                          library_.destroy_srq, "make a receive queue"));
  for (int posted = 0; posted < kReceiveDepth; posted += kBatch) {
    errno = PostReceives(kBatch);
    if (errno != 0) return LastError("post receives");
  }
  return hailer_.Open();
}

absl::Status Queues::AddPair(int peer) {
  ibv_qp_init_attr shape{
      .send_cq = completions_.get(),
      .recv_cq = completions_.get(),
      .srq = receives_.get(),
      .cap = {.max_send_wr = kSendDepth, .max_send_sge = 1, .max_inline_data = kInlineBytes},
      .qp_type = IBV_QPT_RC};
  EXPERTD_ASSIGN_OR_RETURN(peers_[peer].pair, Own(library_.create_qp(adapter_.domain.get(), &shape),
                                                  library_.destroy_qp, "make a queue pair"));
  return absl::OkStatus();
}

PairNumbers Queues::numbers(int peer) const {
  const Owned<ibv_qp>& pair = peers_[peer].pair;
  return pair == nullptr ? PairNumbers{} : PairNumbers{pair->qp_num, hailer_.number()};
}

absl::Status Queues::Connect(int peer, const Address& own, const Address& there,
                             PairNumbers numbers, const Keys& keys, uint8_t timeout_exponent) {
  ibv_qp* pair = peers_[peer].pair.get();
  peers_[peer].keys = keys;
  unheard_.insert(pair->qp_num);
  EXPERTD_RETURN_IF_ERROR(
      verbs::Connect(adapter_, pair, own, there, numbers.reliable, timeout_exponent));
  return hailer_.AddPeer(peer, there, numbers.hailer);
}

int Queues::PostReceives(int count) {
  ibv_recv_wr requests[kBatch];
  for (int index = 0; index < count; ++index) {
    requests[index] = {kReceiveId, index + 1 < count ? &requests[index + 1] : nullptr};
  }
  ibv_recv_wr* refused = nullptr;
  return ibv_post_srq_recv(receives_.get(), requests, &refused);
}

/// Posts a batch of WQEs with one doorbell. Only the last is signalled.
size_t Queues::Post(int rank, std::span<const proxy::Write> writes) {
  Peer& peer = peers_[rank];
  if (peer.failed) return writes.size();
  if (unheard_.contains(peer.pair->qp_num)) {
    if (!hailer_.Exchange(rank)) return 0;
    unheard_.erase(peer.pair->qp_num);
  }
  const size_t count = std::min(
      {writes.size(), size_t{kBatch}, kSendDepth - peer.in_flight, kMaxInFlight - in_flight_});
  if (count == 0) return 0;
  ibv_sge sources[kBatch];
  ibv_send_wr requests[kBatch];
  for (size_t index = 0; index < count; ++index) {
    const proxy::Write& write = writes[index];
    const bool last = index + 1 == count;
    const bool inlined = write.from_area == proxy::kMail && write.bytes <= kInlineBytes;
    sources[index] = {local_.base[write.from_area] + write.from, write.bytes,
                      local_.key[write.from_area]};
    ibv_send_wr& request = requests[index];
    request = {.wr_id = (last ? count << kCountShift : 0) | rank,
               .next = last ? nullptr : &request + 1,
               .sg_list = &sources[index],
               .num_sge = 1,
               .opcode = write.tagged ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE};
    request.send_flags = (last ? IBV_SEND_SIGNALED : 0) | (inlined ? IBV_SEND_INLINE : 0);
    request.imm_data = htobe32(write.tag);
    request.wr.rdma = {peer.keys.base[write.to_area] + write.to, peer.keys.key[write.to_area]};
  }
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(peer.pair.get(), requests, &refused); error != 0) {
    Fail(rank, absl::StrFormat("the NIC refused a write: %s", std::strerror(error)));
  } else {
    peer.in_flight += count;
    in_flight_ += count;
  }
  return count;
}

int Queues::Harvest() {
  ibv_wc completions[kBatch];
  const int count = ibv_poll_cq(completions_.get(), kBatch, completions);
  if (count < 0) Fail(-1, "its completion queue has failed");
  int receives = 0;
  for (const ibv_wc& completion : std::span(completions, Max(count, 0))) {
    const bool ok = completion.status == IBV_WC_SUCCESS;
    if (completion.wr_id == kReceiveId) {
      // A failed receive needs no report here, since the sender gets an error of its own.
      if (ok) pending_.tags.push_back(be32toh(completion.imm_data));
      unheard_.erase(completion.qp_num);
      ++receives;
      continue;
    }
    const auto peer = static_cast<int32_t>(completion.wr_id);
    peers_[peer].in_flight -= completion.wr_id >> kCountShift;
    in_flight_ -= completion.wr_id >> kCountShift;
    if (ok) continue;
    Fail(peer, absl::StrFormat("a write failed: %s (vendor code %#x)",
                               library_.wc_status_str(completion.status), completion.vendor_err));
  }
  if (receives != 0 && PostReceives(receives) != 0) Fail(-1, "its receive queue has failed");
  return count;
}

/// Only a queue pair's first error has the cause. The rest are WQEs that the NIC flushes.
void Queues::Fail(int peer, std::string cause) {
  if (peer >= 0 && std::exchange(peers_[peer].failed, true)) return;
  pending_.failures.push_back({peer, std::move(cause)});
}

void Queues::Poll(proxy::Events& events) {
  Harvest();
  events.tags.insert(events.tags.end(), pending_.tags.begin(), pending_.tags.end());
  events.failures.insert(events.failures.end(), pending_.failures.begin(), pending_.failures.end());
  pending_.tags.clear();
  pending_.failures.clear();
}

bool Queues::PrepareToSleep() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (library_.get_cq_event(notices_.get(), &queue, &context) == 0) {
    library_.ack_cq_events(queue, 1);
  }
  if (ibv_req_notify_cq(completions_.get(), 0) != 0) Fail(-1, "its completion queue has failed");
  // Completions from before the queue was armed raise no event, so poll once more.
  return Harvest() <= 0 && pending_.tags.empty();
}

}  // namespace expertd::verbs
