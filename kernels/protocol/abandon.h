// What a doorbell kernel does when its engine does not serve a command.
//
// The caller may reuse its buffers once the call has failed, so an engine that wakes up later must
// leave them alone. The doorbell kernel marks the lane as abandoned, and no persistent kernel
// starts to serve such a lane. A kernel already at work gets kLeaveNs to end: on a GPU its next
// wait finds the group broken, and on the CPU an AbandonWatch interrupts it.
#pragma once

#include "kernels/protocol/run.h"

namespace expertd {

constexpr uint64_t kLeaveNs = 200'000'000;

/// One thread calls this, once its wait for served() has been given up.
template <class Team, class Served>
EXPERTD_HD void Abandon(Team& team, LaneControl& lane, Revocation reason, Served served) {
  StoreRelease(lane.abandoned, reason.word);
  const uint64_t start = team.Now();
  for (uint64_t waited = 0; waited < kLeaveNs && !served(); waited = team.Now() - start) {
    team.Pause(waited);
  }
}

/// Marks the results of a command that was not served as failed, as the engine's kernel would have.
/// `addresses` are the buffers' addresses in the worker. All `threads` call this.
EXPERTD_COLD void MarkUnserved(const View& view, const Command& command, const uint64_t* addresses,
                               int thread, int threads) {
  const auto fill = [&](Buffer buffer, int64_t words, uint32_t value) {
    if (addresses[buffer] == 0) return;
    auto* to = reinterpret_cast<uint32_t*>(addresses[buffer]);  // NOLINT(performance-no-int-to-ptr)
    EXPERTD_ROLLED
    for (int64_t i = thread; i < words; i += threads) to[i] = value;
  };
  if (command.phase == Phase::kSend || command.starts != 0) return;
  const Shape& shape = command.shape;
  if (command.op == Op::kReceive) fill(kOut, command.bytes / 4, kNanAsBf16OrFloat);
  if (command.op == Op::kCombine) {
    fill(kOut, int64_t{command.tokens} * shape.hidden / 2, kNanAsBf16OrFloat);
    fill(kOutWeights, int64_t{command.tokens} * shape.topk, kNanAsBf16OrFloat);
  }
  if (command.op != Op::kDispatch && command.op != Op::kCount) return;
  const int64_t experts = ExpertMap::For(shape.experts, view.ranks()).count(view.rank);
  fill(kExpertCounts, experts, 0);
  fill(kExpertEnds, 2 * experts, 0);
  fill(kSourceCounts, (shape.layout == Layout::kExpert ? experts : 1) * view.ranks(), 0);
  const int id_words = command.id_type == IdType::kInt64 ? 2 : 1;
  fill(kOutIds, int64_t{command.capacity} * shape.topk * id_words, ~0U);
  if (command.reuse_handle == 0) fill(kHandle, HandleLayout::kStarts / 4 + view.ranks() + 1, 0);
}

}  // namespace expertd
