// A network that delays and reorders, by seed, all that kernels/protocol/port.h allows.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "kernels/protocol/port.h"

namespace expertd::test {

class Network {
 public:
  struct Counters {
    std::atomic<int64_t> bytes = 0;
    std::atomic<int64_t> signals = 0;
  };

  /// `views` has each rank's.
  Network(std::vector<View> views, uint64_t seed);

  void Send(int source, const Put& put);
  void Send(int source, const Raise& raise);
  /// Whether all that `source` has sent has arrived.
  bool Delivered(int source);
  /// Nothing more arrives at `rank`.
  void Cut(int rank);

  Counters& counters() { return counters_; }

 private:
  struct Packet {
    int source;
    /// A signal has no bytes, its index in `to` and its rise in `from`.
    Put put;
  };

  void Queue(const Packet& packet);
  /// Returns false if nothing is on its way.
  bool DeliverOne();
  bool MustWait(std::list<Packet>::iterator signal);

  const std::vector<View> views_;
  std::mutex mutex_;
  std::mt19937_64 random_;
  std::list<Packet> pending_;
  std::vector<bool> cut_;
  Counters counters_;
  std::jthread thread_;
};

struct NetworkPort {
  Network* network;

  template <class Team>
  Revocation Put(Team&, const View& view, const expertd::Put& put) const {
    network->Send(view.rank, put);
    return {};
  }
  template <class Team>
  Revocation Raise(Team&, const View& view, const expertd::Raise& raise) const {
    network->Send(view.rank, raise);
    return {};
  }
  static uint64_t ReadSignal(const View& view, int, int, int index) {
    return LoadAcquire(view.control(view.rank).signals[index]);
  }
  template <class Team>
  Revocation Quiet(Team& team, const View& view, int lane) const {
    return Await(team, view, lane, -1, [&] { return network->Delivered(view.rank); });
  }
};

}  // namespace expertd::test
