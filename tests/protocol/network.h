// A network that delays and reorders, by seed, all that kernels/protocol/port.h allows.
#pragma once

#include <array>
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
    std::atomic<int64_t> puts = 0;
    std::atomic<int64_t> signals = 0;
    /// The longest chain of signals, of which each was sent by a rank that had read the one before.
    std::atomic<int> crossings = 0;
  };

  /// `views` has each rank's.
  Network(std::vector<View> views, uint64_t seed);

  void Send(int source, const Put& put);
  void Send(int source, const Raise& raise);
  uint64_t ReadSignal(int rank, int index);
  /// Starts a new count of Counters::crossings, while no rank is in an operation.
  void ForgetCrossings();
  /// Whether all that `source` has sent has arrived.
  bool Delivered(int source);
  void AwaitDelivery(int source);
  /// From now on `source` pauses before each put but those of control messages.
  void SlowDown(int source) { slow_ = source; }
  /// Nothing more arrives at `rank`.
  void Cut(int rank);

  Counters& counters() { return counters_; }
  /// What the port says, by seed.
  bool signals_are_on_gpu() const { return signals_are_on_gpu_; }

 private:
  struct Packet {
    int source;
    /// A signal has no bytes, its index in `to` and its rise in `from`.
    Put put;
    int crossings = 0;
  };
  /// The crossings behind each signal that has arrived at a rank, and behind those that it has
  /// read.
  struct Chains {
    std::array<std::atomic<int>, kSignals> arrived{};
    std::atomic<int> read = 0;
  };

  void Queue(const Packet& packet);
  /// Returns false if nothing is on its way.
  bool DeliverOne();
  bool MustWait(std::list<Packet>::iterator signal);

  const std::vector<View> views_;
  const bool signals_are_on_gpu_;
  int slow_ = -1;
  std::mutex mutex_;
  std::mt19937_64 random_;
  std::list<Packet> pending_;
  std::vector<bool> cut_;
  std::vector<Chains> chains_;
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
  bool SignalsAreOnGpu() const { return network->signals_are_on_gpu(); }
  uint64_t ReadSignal(const View& view, int, int, int index) const {
    return network->ReadSignal(view.rank, index);
  }
  template <class Team>
  Revocation Quiet(Team& team, const View& view, int lane) const {
    return Await(team, view, lane, -1, [&] { return network->Delivered(view.rank); });
  }
};

}  // namespace expertd::test
