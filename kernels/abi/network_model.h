// What a dispatch or combine costs across nodes by each protocol, from which all ranks choose.
//
// It works in integers, so that hosts and kernels of any machine come to the same answer.
#pragma once

#include "kernels/abi/window.h"

namespace expertd {

/// The times are in nanoseconds, for uniformly random routing over nodes of equal size.
class NetworkModel {
 public:
  /// A NIC of 400 Gb/s for each rank, and the time from a post until its signal is seen.
  static constexpr uint64_t kBytesPerNs = 50;
  static constexpr uint64_t kCrossingNs = 8'000;
  /// What an operation of one token takes by each protocol if the network takes no time.
  static constexpr uint64_t kDirectNs = 13'000;
  static constexpr uint64_t kRelayedNs = 45'000;

  /// A row has `row_bytes` on the wire.
  EXPERTD_HD NetworkModel(const WindowLayout& window, const Command& command, int row_bytes)
      : row_bytes_(row_bytes) {
    const int topk = command.shape.topk;
    const int remote_ranks = window.ranks - window.ranks / window.nodes;
    const bool combine = command.op == Op::kCombine;
    const bool row_each = combine && command.shape.layout != Layout::kToken;
    direct_rows_ = row_each ? kOne * topk / window.ranks * remote_ranks
                            : ChanceOfVisit(window.ranks, topk) * remote_ranks;
    // In these cases no relay may stand between two ranks.
    const bool relays = !window.masks() && !(row_each && command.sum == SumOrder::kRoundOnce);
    relayed_rows_ = relays ? ChanceOfVisit(window.nodes, topk) * (window.nodes - 1) : direct_rows_;
    relayed_crossings_ = combine && relays ? 2 : 1;
  }

  /// The time for which a batch occupies a rank's NIC.
  EXPERTD_HD uint64_t direct_wire_ns(int tokens) const { return WireNs(tokens, direct_rows_); }
  EXPERTD_HD uint64_t relayed_wire_ns(int tokens) const { return WireNs(tokens, relayed_rows_); }

  EXPERTD_HD uint64_t direct_ns(int tokens) const {
    return kDirectNs + kCrossingNs + direct_wire_ns(tokens);
  }
  EXPERTD_HD uint64_t relayed_ns(int tokens) const {
    return kRelayedNs + relayed_crossings_ * kCrossingNs + relayed_wire_ns(tokens);
  }

  /// Whether to go direct if the batch may have from `fewest` to `most` tokens. Going direct loses
  /// most with the largest batch, and relaying with the smallest. This takes the smaller factor.
  EXPERTD_HD bool PrefersDirect(int fewest, int most) const {
    return direct_ns(most) * direct_ns(fewest) <= relayed_ns(most) * relayed_ns(fewest);
  }

 private:
  /// Chances and numbers of rows for each token are multiples of the inverse of this.
  static constexpr uint32_t kOne = 1 << 20;

  /// The chance that any of `topk` ids names a given one of `targets`.
  EXPERTD_HD static uint32_t ChanceOfVisit(int targets, int topk) {
    uint32_t missed = kOne;
    EXPERTD_ROLLED
    for (int k = 0; k < topk; ++k) missed -= missed / targets;
    return kOne - missed;
  }

  EXPERTD_HD uint64_t WireNs(int tokens, uint32_t rows) const {
    return uint64_t{rows} * row_bytes_ * tokens / (kOne * kBytesPerNs);
  }

  uint32_t row_bytes_;
  uint32_t direct_rows_;
  uint32_t relayed_rows_;
  uint32_t relayed_crossings_;
};

}  // namespace expertd
