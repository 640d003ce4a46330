#pragma once

#include "kernels/net/gin_port.h"
#include "kernels/net/greeting.h"

namespace expertd {

/// Greets every member of other nodes on every context, and so through each of NCCL's NICs. It has
/// a signal and counters of its own, behind the port's, and takes no ticket. So the port starts as
/// if nothing had been sent, provided that it sends nothing before the greetings have finished.
struct GinGreeting {
  /// What a communicator needs for the port and the greeting together.
  static constexpr int Signals(int ranks) { return GinSignals(ranks) + 1; }
  static constexpr int Counters(int ranks) { return GinCounters(ranks) + ranks; }

  static GinGreeting Of(const View& view) {
    return {Greeting::Of(view), view.ranks(), view.first_local(), view.locals()};
  }

  /// If `post`, greets over port.links[index], whose queue is still empty. In any case, sets that
  /// link's `finished` to 1 if the peer's NIC has acknowledged the greeting, and else to 0.
  template <class Net>
  EXPERTD_HD void Step(const GinPortOver<Net>& port, int index, bool post) const {
    const int peer = index / port.contexts;
    const int context = index % port.contexts;
    GinLink& link = port.links[index];
    const uint64_t member = LoadRelaxed<Scope::kGpu>(link.member);
    if (member == 0 || InRange(peer - first_local, locals)) return;
    const int counter = GinCounters(ranks) + peer;
    if (post) {
      // Only with a signal does the counter mean that the write has arrived.
      port.net.PutAndSignal(context, static_cast<int>(member - 1), counter, write.to, write.from,
                            Greeting::kBytes, GinSignals(ranks), 1);
    }
    StoreRelaxed<Scope::kGpu>(link.finished, port.net.ReadCounter(context, counter));
  }

  Greeting write;
  int32_t ranks;
  int32_t first_local;
  int32_t locals;
};

}  // namespace expertd
