// A group in one process, whose nodes are joined by a network that takes no time.
#pragma once

#include <thread>
#include <vector>

#include "kernels/host/backend.h"

namespace expertd::bench {

enum class Network {
  kNone,
  /// The product's kernels post to their rings, and a host thread in place of the proxy raises the
  /// signals in host memory at once.
  kProxy,
  /// See InstantKernel().
  kInstant,
};

struct RigOptions {
  int ranks;
  Network network;
  bool relays;
  uint64_t slot_bytes;
  int sms;
};

/// Unless the network is kNone, the group has two nodes. The slot in which a rank stages a put is
/// the same memory as the slot to which it goes, so only signals have to travel.
class Rig {
 public:
  static absl::StatusOr<std::unique_ptr<Rig>> Create(Backend& backend, const RigOptions& options);

  Backend& backend() const { return backend_; }
  const View& view(int rank) const { return ranks_[rank].view; }
  Stream stream(int rank) const { return ranks_[rank].stream.get(); }
  const std::vector<int>& node_starts() const { return node_starts_; }

  absl::Status Run(int rank, const Command& command) const;
  /// Waits for the rank's stream, and returns any failure of its kernels.
  absl::Status Finish(int rank) const;

 private:
  struct Rank {
    View view;
    std::shared_ptr<Board> board;
    Mapping pinned;
    std::shared_ptr<void> stream;
  };

  Rig(Backend& backend, const RigOptions& options) : backend_(backend), options_(options) {}

  absl::Status MapWindows(const WindowLayout& layout);
  absl::Status AddRank(const WindowLayout& layout, int rank);
  void ActAsProxy(const std::stop_token& stop) const;

  Backend& backend_;
  const RigOptions options_;
  std::vector<int> node_starts_;
  Mapping windows_;
  std::vector<Rank> ranks_;
  std::jthread proxy_;
};

}  // namespace expertd::bench
