// The port over NCCL's GPU-initiated networking (GIN). Tests run it on the CPU, over a model.
//
// A Net has
//
//   void Put(context, member, counter, to, from, bytes)
//   void PutAndSignal(context, member, counter, to, from, bytes, signal, rise)
//   uint64_t ReadSignal(context, signal)
//   uint64_t ReadCounter(context, counter)
//
// Each context has its own signals and counters, and its own queue to each member. An operation
// adds 1 to its counter when it finishes: a put when its source has been read, a signal when the
// peer's NIC has acknowledged it. A signal arrives behind its own put, which may be empty, and the
// earlier operations of its queue.
#pragma once

#include "kernels/net/gin_credits.h"
#include "kernels/protocol/port.h"

namespace expertd {

/// One queue, in memory that only the engine sees.
struct alignas(64) GinLink {
  /// 1 + the peer's rank in the communicator, or 0 if what is sent to it is dropped.
  uint64_t member;
  /// The Revocation with which an operation was left unsent. No signal may follow such a gap.
  uint64_t broken;
  uint64_t tickets;
  /// Batches below this are known to have credit.
  uint64_t cleared;

  // For the host.
  uint64_t put_bytes;
  uint64_t puts;
  uint64_t signals;
  /// Operations that had finished at the last GinPortOver::Survey().
  uint64_t finished;
};

/// The protocol's signals, and one more that takes the signals of quiets and is never read.
EXPERTD_HD constexpr int GinSignals(int ranks) { return SignalIndex(0, Signal{}, ranks) + 1; }
EXPERTD_HD constexpr int GinCounters(int ranks) { return ranks * GinCredits::kCounters; }

template <class Net>
struct GinPortOver {
  Net net;
  /// By peer, then context.
  GinLink* links;
  int32_t contexts;
  GinCredits credits;

  /// GIN does not order two contexts, so a lane's traffic between two ranks uses one, which both
  /// ends compute. NCCL gives context n the NIC n mod their count. Rows travel within a rail, so to
  /// spread them over NICs the context varies with both the rail and the peer's node.
  EXPERTD_HD int ContextFor(int lane, int rank, int other, const NodeTable& nodes) const {
    const uint32_t turn = lane + Min(rank, other) + nodes.of[rank] + nodes.of[other];
    return static_cast<int>(turn % static_cast<uint32_t>(contexts));
  }

  template <class Team>
  EXPERTD_HD Revocation Put(Team& team, const View& view, const expertd::Put& put) const {
    const Queue queue = QueueTo(view, put.lane, put.peer);
    return Post(team, view, put.lane, queue, [&](int member, int counter) {
      net.Put(queue.context, member, counter, put.to, put.from, put.bytes);
      CountPut(queue, put);
    });
  }

  template <class Team>
  EXPERTD_HD Revocation Raise(Team& team, const View& view, const expertd::Raise& raise) const {
    return PutAndRaise(team, view, {raise.lane, raise.peer}, raise);
  }

  /// One operation in place of two, which takes half the credit and half the work requests.
  template <class Team>
  EXPERTD_HD Revocation PutAndRaise(Team& team, const View& view, const expertd::Put& put,
                                    const expertd::Raise& raise) const {
    const Queue queue = QueueTo(view, raise.lane, raise.peer);
    return Post(team, view, raise.lane, queue, [&](int member, int counter) {
      net.PutAndSignal(queue.context, member, counter, put.to, put.from, put.bytes, raise.index,
                       raise.rise);
      if (put.bytes != 0) CountPut(queue, put);
      AddRelaxed<Scope::kGpu>(link(queue).signals, 1);
    });
  }

  EXPERTD_HD static bool SignalsAreOnGpu() { return true; }
  EXPERTD_HD uint64_t ReadSignal(const View& view, int lane, int source, int index) const {
    return net.ReadSignal(QueueTo(view, lane, source).context, index);
  }

  /// GIN's flush has no time limit and says nothing of arrival. So this sends a signal on each used
  /// queue, and waits for the NIC's acknowledgement, which needs no kernel on the peer.
  template <class Team>
  EXPERTD_HD Revocation Quiet(Team& team, const View& view, int lane) const {
    const Revocation given_up = ForUsedQueues(view, [&](Queue queue) {
      return Post(team, view, lane, queue, [&](int member, int counter) {
        net.PutAndSignal(queue.context, member, counter, 0, 0, 0, GinSignals(view.ranks()) - 1, 1);
      });
    });
    if (given_up) return given_up;
    return ForUsedQueues(view, [&](Queue queue) {
      const uint64_t& tickets = link(queue).tickets;
      const int64_t batch = credits.BatchOf(LoadRelaxed<Scope::kGpu>(tickets) - 1);
      return AwaitQueue(team, view, lane, queue, [&] {
        // Read the counter first, so that it cannot include an operation that `tickets` lacks.
        const uint64_t counter = ReadCounter(queue, batch);
        const int64_t target = credits.After(batch, LoadRelaxed<Scope::kGpu>(tickets));
        return GinCredits::Reached(counter, target) && Finished(queue, batch - 1);
      });
    });
  }

  /// Sets GinLink::finished of links[index].
  EXPERTD_HD void Survey(int index) const {
    const Queue queue{index / contexts, index % contexts};
    StoreRelaxed<Scope::kGpu>(link(queue).finished, ReadCounter(queue, 0) + ReadCounter(queue, 1));
  }

 private:
  struct Queue {
    int peer;
    int context;
  };

  EXPERTD_HD Queue QueueTo(const View& view, int lane, int peer) const {
    return {peer, ContextFor(lane, view.rank, peer, view.control(view.rank).nodes)};
  }
  EXPERTD_HD GinLink& link(Queue queue) const {
    return links[queue.peer * contexts + queue.context];
  }
  EXPERTD_HD void CountPut(Queue queue, const expertd::Put& put) const {
    AddRelaxed<Scope::kGpu>(link(queue).put_bytes, put.bytes);
    AddRelaxed<Scope::kGpu>(link(queue).puts, 1);
  }
  EXPERTD_HD static int CounterFor(Queue queue, int64_t batch) {
    return queue.peer * GinCredits::kCounters + GinCredits::CounterOf(batch);
  }
  EXPERTD_HD uint64_t ReadCounter(Queue queue, int64_t batch) const {
    return net.ReadCounter(queue.context, CounterFor(queue, batch));
  }
  EXPERTD_HD bool Finished(Queue queue, int64_t batch) const {
    return GinCredits::Reached(ReadCounter(queue, batch), credits.After(batch));
  }

  template <class Visit>
  EXPERTD_HD Revocation ForUsedQueues(const View& view, Visit visit) const {
    EXPERTD_ROLLED
    for (int i = 0; i < view.ranks() * kLanes; ++i) {
      const Queue queue = QueueTo(view, i % kLanes, i / kLanes);
      if (LoadRelaxed<Scope::kGpu>(link(queue).member) == 0) continue;
      if (LoadRelaxed<Scope::kGpu>(link(queue).tickets) == 0) continue;
      if (const Revocation given_up = visit(queue)) return given_up;
    }
    return {};
  }

  /// Calls send(member, counter) once the queue is sure to have room.
  template <class Team, class Send>
  EXPERTD_HD Revocation Post(Team& team, const View& view, int lane, Queue queue, Send send) const {
    GinLink& state = link(queue);
    const Revocation broken{LoadRelaxed<Scope::kGpu>(state.broken)};
    const uint64_t member = LoadRelaxed<Scope::kGpu>(state.member);
    const uint64_t cleared = LoadRelaxed<Scope::kGpu>(state.cleared);
    if (EXPERTD_RARELY(broken || member == 0)) return broken;
    const int64_t batch = credits.BatchOf(AddRelaxed<Scope::kGpu>(state.tickets, 1));
    if (EXPERTD_RARELY(batch >= static_cast<int64_t>(cleared))) {
      const Revocation given_up = AwaitQueue(team, view, lane, queue, [&] {
        return Finished(queue, batch - 2) && Finished(queue, batch - 3);
      });
      if (given_up || LoadRelaxed<Scope::kGpu>(state.member) == 0) return given_up;
      StoreRelaxed<Scope::kGpu>(state.cleared, batch + 1);
    }
    send(static_cast<int>(member - 1), CounterFor(queue, batch));
    return {};
  }

  /// Waits until done(). If the peer is gone, the link is closed instead, under either policy.
  template <class Team, class Done>
  EXPERTD_HD Revocation AwaitQueue(Team& team, const View& view, int lane, Queue queue,
                                   Done done) const {
    const Revocation given_up = Await(team, view, lane, queue.peer, [&] {
      if (done()) return true;
      if (!IsGone(view, queue.peer)) return false;
      StoreRelaxed<Scope::kGpu>(link(queue).member, 0);
      return true;
    });
    if (given_up) StoreRelaxed<Scope::kGpu>(link(queue).broken, given_up.word);
    return given_up;
  }
};

}  // namespace expertd
