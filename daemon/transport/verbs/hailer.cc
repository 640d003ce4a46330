#include "daemon/transport/verbs/hailer.h"

#include <endian.h>

#include <cerrno>

namespace expertd::verbs {
namespace {

constexpr int kHailsInFlight = 64;
constexpr int kHailsAwaited = 256;
constexpr std::chrono::milliseconds kInterval{50};
/// The Q_Key of both ends. One with the top bit set would need privileges.
constexpr uint32_t kQueueKey = 0x65787074;
/// Set beside the sender's rank in an answer, which is not answered in turn.
constexpr uint32_t kIsAnswer = 1U << 31;

enum Id : uint64_t { kSend, kReceive };

}  // namespace

absl::Status Hailer::Open() {
  const Library& library = *adapter_.library;
  EXPERTD_ASSIGN_OR_RETURN(
      registration_,
      Registration::OfHost(adapter_, std::as_writable_bytes(std::span(&header_, 1))));
  EXPERTD_ASSIGN_OR_RETURN(
      completions_, Own(library.create_cq(adapter_.context.get(), kHailsInFlight + kHailsAwaited,
                                          nullptr, nullptr, 0),
                        library.destroy_cq, "make a completion queue"));
  ibv_qp_init_attr shape{.send_cq = completions_.get(),
                         .recv_cq = completions_.get(),
                         .cap = {kHailsInFlight, kHailsAwaited, 1, 1},
                         .qp_type = IBV_QPT_UD,
                         .sq_sig_all = 1};
  EXPERTD_ASSIGN_OR_RETURN(pair_, Own(library.create_qp(adapter_.domain.get(), &shape),
                                      library.destroy_qp, "make a queue pair for datagrams"));
  EXPERTD_RETURN_IF_ERROR(StartDatagrams(adapter_, pair_.get(), kQueueKey));
  for (int posted = 0; posted < kHailsAwaited; ++posted) {
    errno = PostReceive();
    if (errno != 0) return LastError("post receives");
  }
  return absl::OkStatus();
}

absl::Status Hailer::AddPeer(int peer, const Address& address, uint32_t number) {
  EXPERTD_ASSIGN_OR_RETURN(peers_[peer].path, HandleTo(adapter_, address));
  peers_[peer].number = number;
  return absl::OkStatus();
}

int Hailer::PostReceive() {
  ibv_sge place{reinterpret_cast<uint64_t>(&header_), sizeof header_, registration_.region->lkey};
  ibv_recv_wr request{kReceive, nullptr, &place, 1};
  ibv_recv_wr* refused = nullptr;
  return ibv_post_recv(pair_.get(), &request, &refused);
}

void Hailer::Harvest() {
  ibv_wc completions[kHailsInFlight];
  const int count = ibv_poll_cq(completions_.get(), kHailsInFlight, completions);
  for (const ibv_wc& completion : std::span(completions, Max(count, 0))) {
    if (completion.wr_id == kSend) {
      --in_flight_;
    } else if (completion.status == IBV_WC_SUCCESS) {
      const uint32_t immediate = be32toh(completion.imm_data);
      if (const uint32_t source = immediate & ~kIsAnswer; source < peers_.size()) {
        peers_[source].heard = true;
        if (immediate == source) peers_[source].awaits_answer = true;
      }
      PostReceive();
    }
  }
}

bool Hailer::Exchange(int rank) {
  Harvest();
  Peer& peer = peers_[rank];
  const auto now = std::chrono::steady_clock::now();
  if (peer.heard || now < peer.next_hail || in_flight_ == kHailsInFlight) return peer.heard;
  peer.next_hail = now + kInterval;
  Send(peer, rank_);
  return false;
}

void Hailer::Answer() {
  Harvest();
  for (Peer& peer : peers_) {
    if (!peer.awaits_answer || peer.path == nullptr || in_flight_ == kHailsInFlight) continue;
    peer.awaits_answer = false;
    Send(peer, rank_ | kIsAnswer);
  }
}

void Hailer::Send(const Peer& peer, uint32_t immediate) {
  ibv_send_wr request{.wr_id = kSend, .opcode = IBV_WR_SEND_WITH_IMM};
  request.imm_data = htobe32(immediate);
  request.wr.ud = {peer.path.get(), peer.number, kQueueKey};
  ibv_send_wr* refused = nullptr;
  if (ibv_post_send(pair_.get(), &request, &refused) == 0) ++in_flight_;
}

}  // namespace expertd::verbs
