// When a doorbell kernel knocks.
//
// A parked kernel takes several microseconds to wake, so the knock should precede the ring by as
// much. In a CUDA graph the doorbell kernel of a low-latency call starts far earlier than that:
// once all blocks of the previous kernel have started. To knock then would let the engine idle on
// SMs that the worker's other streams could use. So it notes how long it has waited for its turn,
// and the next one for the same call knocks when most of that time has passed. Other doorbell
// kernels start as the previous kernel ends, and knock at once.
#pragma once

#include "kernels/abi/ringing.h"
#include "kernels/protocol/doorbell.h"

namespace expertd {

/// Makes the rank's other persistent kernels park as soon as they are idle.
EXPERTD_HD void ClaimSms(const View& view, const Doorbell& doorbell) {
  StoreRelaxed<Scope::kGpu>(view.control(view.rank).last_rung, OffsetOf(view, doorbell));
}

class Knocker {
 public:
  /// `knocked` is in the block's shared memory, and starts as 0.
  EXPERTD_HD Knocker(const View& view, const Ringing& ringing, uint32_t& knocked)
      : view_(view), ringing_(ringing), knocked_(knocked) {}

  /// A thread that does not wait for the previous kernel calls this. It returns once either thread
  /// has knocked.
  template <class Team>
  EXPERTD_HD void KnockAhead(Team& team) {
    if (!ringing_.starts_early()) return KnockOnce();
    const uint64_t start = team.Now();
    const uint64_t noted = LoadRelaxed<Scope::kGpu>(note());
    const uint64_t expected_ns =
        (noted ^ ringing_.fingerprint) > kLongestNs ? 0 : noted & kLongestNs;
    while (team.Now() - start + kWakingNs < expected_ns - expected_ns / 8) {
      if (BlockLoad(knocked_) != 0) return;
      team.Nap();
    }
    KnockOnce();
  }

  /// The thread that will ring calls this when the previous kernel has ended.
  EXPERTD_HD void NoteTurn(uint64_t waited_ns) {
    KnockOnce();
    if (!ringing_.starts_early()) return;
    StoreRelaxed<Scope::kGpu>(note(),
                              (ringing_.fingerprint & ~kLongestNs) | Min(waited_ns, kLongestNs));
  }

 private:
  /// What a parked kernel may take until it polls, with a cold cache.
  static constexpr uint64_t kWakingNs = 14'000;
  /// A note holds the wait in these bits, and the call's fingerprint in the others.
  static constexpr uint64_t kLongestNs = UINT32_MAX;

  EXPERTD_HD uint64_t& note() const {
    return view_.control(view_.rank).waits_for_turn[ringing_.fingerprint / 2 % kNotedWaits];
  }

  EXPERTD_HD void KnockOnce() {
    // The engine has usually run a low-latency receive half already.
    if (ringing_.protocol == kLowLatency && ringing_.command.phase == Phase::kReceive) return;
    if (BlockOr(knocked_, 1) != 0) return;
    Doorbell& doorbell =
        view_.control(view_.rank).lanes[ringing_.lane].doorbells[ringing_.protocol];
    OrRelaxed(doorbell.wake, 1);
    StoreRelaxed<Scope::kGpu>(doorbell.knocked, 1);
    ClaimSms(view_, doorbell);
  }

  const View& view_;
  const Ringing& ringing_;
  uint32_t& knocked_;
};

}  // namespace expertd
