#pragma once

#include <chrono>

#include "daemon/transport/verbs/queue_pair.h"
#include "daemon/transport/verbs/registration.h"

namespace expertd::verbs {

/// Tells peers by datagram that their queue pair here is connected. A packet to a queue pair that
/// is not gets lost, and the NIC sends it again only after the timeout that outlasts a link's
/// flap, which takes seconds.
class Hailer {
 public:
  /// `adapter` outlives it.
  Hailer(const Adapter& adapter, int rank, int ranks)
      : adapter_(adapter), rank_(rank), peers_(ranks) {}
  Hailer(const Hailer&) = delete;
  absl::Status Open();

  /// What peers call it by.
  uint32_t number() const { return pair_->qp_num; }
  absl::Status AddPeer(int peer, const Address& address, uint32_t number);

  /// Returns whether the peer has hailed this rank. If not, it hails the peer, unless it has just
  /// done so. Datagrams get lost, so the caller asks until it has heard of the peer in some way.
  bool Exchange(int peer);

 private:
  struct Peer {
    Owned<ibv_ah> path;
    uint32_t number = 0;
    bool heard = false;
    std::chrono::steady_clock::time_point next_hail;
  };

  int PostReceive();
  void Harvest();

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
