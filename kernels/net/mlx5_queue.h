// An mlx5 send queue that any number of threads post to at once. tests/mlx5/queue.pml is this file
// in Promela, and changes with it.
//
// A thread takes a ticket with one atomic addition and never gives it back, so nothing is retried.
// It waits only for the NIC to free the ticket's slot, which depends on earlier tickets alone. It
// then writes its WQE and marks the slot as ready. The first thread to find the doorbell free rings
// it for every ready WQE, including other threads'.
#pragma once

#include "kernels/abi/atomics.h"
#include "kernels/net/mlx5_format.h"

namespace expertd::mlx5 {

constexpr uint32_t kFewestSlots = 64;
constexpr uint32_t kMaxSlots = 1024;

/// What a queue shares with the NIC.
struct Rings {
  Request* slots;
  const Completion* completion;
  uint64_t* record;
  /// The NIC's register. Queues may share it.
  uint64_t* doorbell;
  /// The number of slots, a power of two.
  uint32_t depth;
  /// The queue pair's number.
  uint32_t pair;
};

enum class Progress { kPending, kReached, kFailed };

/// The queue lies in the memory of the device that posts. Each `wait(done)` argument polls until
/// done(), or until it gives up.
class SendQueue {
 public:
  SendQueue() = default;
  explicit SendQueue(const Rings& rings) : rings_(rings) {}

  EXPERTD_HD const Rings& rings() const { return rings_; }

  /// Returns whether the request was posted. If not, the queue has failed or the wait was given up,
  /// and nothing later will reach the NIC either.
  template <class Wait>
  EXPERTD_HD bool Post(const Work& work, Wait wait) {
    return PostAs(Reserve(), work, false, wait);
  }

  /// Asks for a completion behind all earlier requests, unless they are known to have ended.
  template <class Wait>
  EXPERTD_HD void BeginQuiet(Wait wait) {
    if (LoadRelaxed<Scope::kGpu>(reserved_) <= LoadAcquire<Scope::kGpu>(completed_)) return;
    const uint64_t ticket = Reserve();
    PostAs(ticket, {Opcode::kNop}, true, wait);
    uint64_t asked = 0;
    do {  // The loop repeats only if another quiet has raised the word.
      asked = LoadRelaxed<Scope::kGpu>(asked_);
    } while (asked <= ticket && !Replace<Scope::kGpu>(asked_, asked, ticket + 1));
  }

  /// Returns whether all requests before this thread's BeginQuiet() have ended well.
  template <class Wait>
  EXPERTD_HD bool EndQuiet(Wait wait) {
    return AwaitEnded(LoadRelaxed<Scope::kGpu>(asked_), wait);
  }

  // The steps of a post.

  EXPERTD_HD uint64_t Reserve() { return AddRelaxed<Scope::kGpu>(reserved_, 1); }

  /// A GPU may stall warp lanes that have a slot until their whole warp has. So the tickets that a
  /// warp brings here together must lie within half a queue, as those of one Reserve() do.
  template <class Wait>
  EXPERTD_HD bool PostAs(uint64_t ticket, const Work& work, bool completes, Wait wait) {
    if (!Fill(ticket, work, completes, wait)) return false;
    // An addition sets the slot's bit in even laps, and clears it in odd ones.
    const uint64_t bit = uint64_t{1} << ticket % 64;
    AddRelease<Scope::kGpu>(marks(ticket), OddLap(ticket) ? 0 - bit : bit);
    Publish();
    return true;
  }

  template <class Wait>
  EXPERTD_HD bool Fill(uint64_t ticket, const Work& work, bool completes, Wait wait) {
    const uint64_t depth = rings_.depth;
    if (EXPERTD_RARELY(!AwaitEnded(Max(ticket + 1, depth) - depth, wait))) {
      StoreRelaxed<Scope::kGpu>(abandoned_, 1);
      return false;
    }
    const bool ends_half = ((ticket + 1) & (depth / 2 - 1)) == 0;
    slot(ticket) = Encode(work, rings_.pair, ticket, completes || ends_half);
    return true;
  }

  /// Hands the NIC all WQEs below `posted`, and their data. One thread at a time calls this.
  EXPERTD_HD void Ring(uint64_t posted) {
    // Read the WQE first: once the record is written, the NIC may complete it and free its slot.
    const uint64_t last = slot(posted - 1).words[0];
    StoreRelease(*rings_.record, DoorbellRecord(posted));
    StoreRelease(*rings_.doorbell, last);
  }

 private:
  EXPERTD_HD Request& slot(uint64_t ticket) { return rings_.slots[ticket & (rings_.depth - 1)]; }
  EXPERTD_HD uint64_t& marks(uint64_t ticket) { return marks_[(ticket & (rings_.depth - 1)) / 64]; }
  EXPERTD_HD bool OddLap(uint64_t ticket) const { return (ticket & rings_.depth) != 0; }

  /// Whether `count` WQEs have completed. Only `completed_` frees slots, so the NIC is at most one
  /// queue depth ahead of it, and a successful compare-and-swap stores an exact count however late.
  EXPERTD_HD Progress Poll(uint64_t count) {
    const uint64_t known = LoadAcquire<Scope::kGpu>(completed_);
    if (known >= count) return Progress::kReached;
    const uint64_t tail = LoadAcquire(rings_.completion->tail);
    if (IsError(tail) || LoadRelaxed<Scope::kGpu>(abandoned_) != 0) return Progress::kFailed;
    const uint64_t ended = Widen(known, tail);
    const bool raised = ended != known && Replace<Scope::kGpu>(completed_, known, ended);
    return raised && ended >= count ? Progress::kReached : Progress::kPending;
  }

  /// The thread that rings the NIC's doorbell may be in this warp, and a tight poll starves it.
  EXPERTD_HD static void GiveWay() {
#ifdef __CUDA_ARCH__
    __nanosleep(100);
#endif
  }

  template <class Wait>
  EXPERTD_HD bool AwaitEnded(uint64_t count, Wait wait) {
    Progress progress = Poll(count);
    if (EXPERTD_RARELY(progress == Progress::kPending)) {
      wait([&] {
        GiveWay();
        return (progress = Poll(count)) != Progress::kPending;
      });
    }
    return progress == Progress::kReached;
  }

  /// The first ticket from `ticket` on that is not marked.
  EXPERTD_HD uint64_t EndOfMarked(uint64_t ticket) {
    for (;; ticket += 64 - ticket % 64) {
      const uint64_t bits = LoadAcquire<Scope::kGpu>(marks(ticket));
      const uint64_t open = (OddLap(ticket) ? bits : ~bits) >> ticket % 64;
      if (open == 0) continue;
      const auto low = static_cast<uint32_t>(open);
      return ticket + (low != 0 ? LowestBit(low) : 32 + LowestBit(open >> 32));
    }
  }

  /// Rings the doorbell for all marked WQEs. The thread that raises the count of callers from 0
  /// keeps ringing until it has served every caller, and the others return at once.
  EXPERTD_HD void Publish() {
    constexpr uint64_t kCallers = 0xffffffff;
    uint64_t turn = AddAcquireRelease<Scope::kGpu>(turn_, 1) + 1;
    if ((turn & kCallers) != 1) return;
    do {
      const uint64_t rung = turn >> 32;
      const uint64_t end = EndOfMarked(rung);
      if (end != rung) Ring(end);
      const uint64_t change = ((end - rung) << 32) - (turn & kCallers);
      turn = AddAcquireRelease<Scope::kGpu>(turn_, change) + change;
    } while ((turn & kCallers) != 0);
  }

  Rings rings_{};
  /// Tickets taken.
  alignas(128) uint64_t reserved_ = 0;
  /// Requests that are known to have ended.
  alignas(128) uint64_t completed_ = 0;
  /// 1 + the last ticket of a quiet.
  uint64_t asked_ = 0;
  /// Nonzero once a ticket has gone unused. The NIC will never get past it, so nobody waits again.
  uint64_t abandoned_ = 0;
  /// High half: how many WQEs were rung, mod 2^32. Low half: the callers of Publish() to serve.
  alignas(128) uint64_t turn_ = 0;
  alignas(128) uint64_t marks_[kMaxSlots / 64] = {};
};

}  // namespace expertd::mlx5
