#pragma once

#include "kernels/net/mlx5_queue.h"
#include "kernels/protocol/port.h"

namespace expertd::mlx5 {

/// What a rank has sent to a peer.
struct Traffic {
  uint64_t put_bytes;
  uint64_t puts;
  uint64_t signals;
};

/// A reliable connection for each lane, so that neither lane's puts wait behind the other's.
struct Peer {
  SendQueue queues[kLanes];
  /// The peer's window. The rkey covers only the part that puts may write.
  Address window;
  /// The peer's Control::signals.
  Address signals;
  /// False for the ranks of this node, and for masked ones.
  bool connected;
};

/// The port of the `mlx5` transport, in which kernels post WQEs themselves, as in IBGDA. A failed
/// queue drops all that it is given. The host reads the same CQE, and reports the link as down.
struct Port {
  /// By rank.
  Peer* peers;
  Traffic* traffic;
  Address window;
  /// Takes the old values that additions fetch.
  Address sink;

  template <class Team>
  EXPERTD_HD Revocation Put(Team& team, const View& view, const expertd::Put& put) const {
    AddRelaxed<Scope::kGpu>(traffic[put.peer].put_bytes, put.bytes);
    AddRelaxed<Scope::kGpu>(traffic[put.peer].puts, 1);
    return Post(team, view, put.lane, put.peer,
                {Opcode::kWrite, peers[put.peer].window + put.to, window + put.from, put.bytes});
  }

  template <class Team>
  EXPERTD_HD Revocation Raise(Team& team, const View& view, const expertd::Raise& raise) const {
    AddRelaxed<Scope::kGpu>(traffic[raise.peer].signals, 1);
    const Address signal = peers[raise.peer].signals + raise.index * sizeof(uint64_t);
    return Post(team, view, raise.lane, raise.peer, {Opcode::kFetchAdd, signal, sink, raise.rise});
  }

  EXPERTD_HD static bool SignalsAreOnGpu() { return true; }
  /// A signal needs no flush: the NIC's atomic reads the word before adding to it, and on PCIe a
  /// read pushes earlier writes ahead.
  EXPERTD_HD static uint64_t ReadSignal(const View& view, int, int, int index) {
    return LoadAcquire(view.control(view.rank).signals[index]);
  }

  template <class Team>
  EXPERTD_HD Revocation Quiet(Team& team, const View& view, int lane) const {
    Revocation given_up;
    QuietQueues(view.ranks(), [&](int peer) {
      return Wait<Team>{team, view, lane, peer, given_up};
    });
    return given_up;
  }

  /// A quiet for the host's use, which leaves the board alone. Returns a peer whose queue had not
  /// ended or failed within the limit, or -1.
  template <class Team>
  EXPERTD_HD int Flush(Team& team, int ranks, uint64_t limit_ns) const {
    const uint64_t start = team.Now();
    int late = -1;
    QuietQueues(ranks, [&](int peer) {
      return [&, peer](auto done) {
        while (!done()) {
          const uint64_t waited = team.Now() - start;
          if (waited >= limit_ns) return void(late = peer);
          team.Pause(waited);
        }
      };
    });
    return late;
  }

 private:
  template <class Team>
  struct Wait {
    Team& team;
    const View& view;
    int lane;
    int peer;
    Revocation& given_up;

    template <class Done>
    EXPERTD_HD void operator()(Done done) const {
      if (given_up) return;
      given_up = Await(team, view, lane, peer, done);
      // The group goes on without that peer, so what is sent to it is only dropped.
      const bool masks = view.layout.masks();
      if (masks && given_up.fault().cause == Cause::kPeerLeft) given_up = {};
    }
  };

  /// Posts to all queues before waiting for any, so that a quiet takes one round trip.
  template <class WaitFor>
  EXPERTD_HD void QuietQueues(int ranks, WaitFor wait_for) const {
    EXPERTD_ROLLED
    for (int index = 0; index < ranks * kLanes; ++index) {
      Peer& peer = peers[index / kLanes];
      if (peer.connected) peer.queues[index % kLanes].BeginQuiet(wait_for(index / kLanes));
    }
    EXPERTD_ROLLED
    for (int index = 0; index < ranks * kLanes; ++index) {
      Peer& peer = peers[index / kLanes];
      if (peer.connected) peer.queues[index % kLanes].EndQuiet(wait_for(index / kLanes));
    }
  }

  template <class Team>
  EXPERTD_HD Revocation Post(Team& team, const View& view, int lane, int peer,
                             const Work& work) const {
    Revocation given_up;
    if (peers[peer].connected) {
      peers[peer].queues[lane].Post(work, Wait<Team>{team, view, lane, peer, given_up});
    }
    return given_up;
  }
};

}  // namespace expertd::mlx5
