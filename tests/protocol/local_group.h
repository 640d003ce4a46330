// A whole group in one process, with no daemon.
#pragma once

#include <functional>
#include <string>

#include "kernels/host/backend.h"
#include "kernels/protocol/doorbell_kernel.h"
#include "tests/protocol/grid.h"
#include "tests/protocol/network.h"

namespace expertd::test {

struct LocalOptions {
  int ranks = 3;
  GridShape grid = {2, 2, 2};
  uint64_t slot_bytes = 1 << 20;
  uint64_t heap_bytes = 8 << 20;
  uint64_t first_sequence = 0;
  absl::Duration timeout = absl::Seconds(60);
  /// The ranks of each node. Empty means one node.
  std::vector<int> nodes;
  Policy policy = Policy::kFail;
  uint64_t pipe_bytes = 0;
  /// Of the delays of the network, and of low-latency stores.
  uint64_t seed = 1;
  bool high_throughput_only = false;
};

class LocalRank {
 public:
  LocalRank(const View& view, const LocalOptions& options, Network* network);

  const View& view() const { return view_; }
  int rank() const { return view_.rank; }
  Board& board() { return board_; }
  Traffic& traffic() { return traffic_; }
  /// Of lane 0.
  Doorbell& doorbell(Protocol protocol = kHighThroughput) const {
    return view_.control(rank()).lanes[0].doorbells[protocol];
  }

  /// Memory that lasts as long as the rank, filled with kPoison. Outside the window its size is
  /// exact, so that AddressSanitizer sees any access beyond it.
  std::byte* Allocate(uint64_t bytes, bool in_window);
  static constexpr uint8_t kPoison = 0xcd;

  /// Checks the command as a client does, and runs it: inline, or through the doorbell while a
  /// Serving lives, in which case its buffers must be in the window.
  void Run(Command command);
  /// Rings with a command as it is, whose results the doorbell kernel cannot reach.
  void Ring(const Command& command, Protocol protocol = kHighThroughput);
  /// Rings with a checked command whose buffers are addresses in the window.
  void RingInWindow(const Command& command);
  /// In inline calls from now on the last block starts so much later, as when SMs are busy.
  void DelayLastBlock(absl::Duration delay) { last_block_delay_ = delay; }
  /// The message of the first failure since the last call, or "".
  std::string TakeError();

  /// Plays the engine of lane 0, generation after generation.
  class Serving {
   public:
    Serving(LocalRank& rank, absl::Duration park_after);
    ~Serving();
    int generations() const { return generations_; }

   private:
    LocalRank& rank_;
    std::atomic<int> generations_ = 0;
    std::array<Admissions, kProtocols> kept_{};
    std::vector<std::jthread> threads_;
  };

 private:
  bool RunOn(GridTeam& team, const Command& command, const Geometry& geometry);
  void Launch(const Ringing& ringing);

  View view_;
  const GridShape grid_;
  Network* const network_;
  Board board_{};
  Traffic traffic_;
  uint64_t heap_used_ = 0;
  bool served_ = false;
  absl::Duration last_block_delay_;
  std::vector<std::vector<std::byte>> blocks_;
};

class LocalGroup {
 public:
  explicit LocalGroup(const LocalOptions& options);

  LocalRank& operator[](int rank) { return ranks_[rank]; }
  Network& network() { return *network_; }
  const std::vector<int>& node_starts() const { return node_starts_; }
  /// Runs `body` for all ranks at once.
  void OnEachRank(const std::function<void(LocalRank&)>& body);

 private:
  std::vector<int> node_starts_ = {0};
  /// By node.
  std::vector<Mapping> windows_;
  std::unique_ptr<Network> network_;
  std::deque<LocalRank> ranks_;
};

}  // namespace expertd::test
