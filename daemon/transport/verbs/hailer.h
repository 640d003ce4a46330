#pragma once

#include <chrono>

#include "daemon/transport/verbs/queue_pair.h"
#include "daemon/transport/verbs/registration.h"

namespace expertd::verbs {

/// Tells peers, over a UD queue pair, that their RC queue pair here is connected. A packet to an
/// unconnected queue pair is dropped, and is resent only after the retransmission timeout, which is
/// seconds long in order to outlast a link flap.
class Hailer {
 public:
  /// `adapter` outlives it.
  Hailer(const Adapter& adapter, int rank, int ranks)
      : adapter_(adapter), rank_(rank), peers_(ranks) {}
  Hailer(const Hailer&) = delete;
  absl::Status Open();

  /// The number of the UD queue pair.
  uint32_t number() const { return pair_->qp_num; }
  absl::Status AddPeer(int peer, const Address& address, uint32_t number);

  /// Returns whether the peer's datagram has come. If not, sends one to the peer, at a bounded
  /// rate. Datagrams get lost, so the caller repeats this until it has heard from the peer.
  bool Exchange(int peer);
  /// Answers the peers that have hailed since the last call. It is for a transport whose writes
  /// give the peer no completion, so that only a datagram can tell the peer that it may write too.
  void Answer();

 private:
  struct Peer {
    Owned<ibv_ah> path;
    uint32_t number = 0;
    bool heard = false;
    bool awaits_answer = false;
    std::chrono::steady_clock::time_point next_hail;
  };

  int PostReceive();
  void Harvest();
  void Send(const Peer& peer, uint32_t immediate);

  const Adapter& adapter_;
  const int rank_;
  int in_flight_ = 0;
  /// Every receive puts a datagram's routing header here, and nobody reads it.
  ibv_grh header_{};

  // Destroyed from the last to the first.
  Registration registration_;
  std::vector<Peer> peers_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> pair_;
};

}  // namespace expertd::verbs
