#pragma once

#include "kernels/net/greeting.h"
#include "kernels/net/mlx5_port.h"

namespace expertd::mlx5 {

/// Posts the greeting to each connected queue, as its first request. So there is always room, and
/// no later completion overwrites the cause of a failure. The host reads the completions.
EXPERTD_HD void Greet(const Port& port, int ranks, const Greeting& greeting) {
  EXPERTD_ROLLED
  for (int index = 0; index < ranks * kLanes; ++index) {
    Peer& peer = port.peers[index / kLanes];
    if (!peer.connected) continue;
    SendQueue& queue = peer.queues[index % kLanes];
    const Work write{Opcode::kWrite, peer.window + greeting.to, port.window + greeting.from,
                     Greeting::kBytes};
    queue.PostAs(queue.Reserve(), write, true, [](auto) {});
  }
}

}  // namespace expertd::mlx5
