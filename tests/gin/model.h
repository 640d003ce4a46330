// GIN on the CPU, with all the freedom that kernels/net/gin_port.h leaves it. Time passes, and the
// network moves, only while a rank waits, so every run is the same.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "kernels/net/gin_port.h"

namespace expertd::test {

class GinModel {
 public:
  static constexpr int kContexts = 4;
  static constexpr int kDepth = 128;
  /// As with GDAKI's queue of counter updates.
  static constexpr int kEntriesOfOperation = 2;
  static constexpr uint64_t kTickNs = 10'000;

  struct Operation {
    int counter;
    /// -1 in a put.
    int signal;
    uint64_t rise;
    /// Where its put goes, unless that is empty.
    std::optional<uint64_t> to;
    bool finished = false;
    bool arrived = false;
  };

  struct Queue {
    /// Those that hold an entry, or have not arrived.
    std::deque<Operation> operations;
    /// Nothing moves before this time.
    uint64_t held_until = 0;
    /// The oldest operation never finishes, and yet later puts do.
    bool first_is_stuck = false;
  };

  struct Net {
    GinModel* model;
    int rank;

    void Put(int context, int member, int counter, uint64_t to, uint64_t, uint64_t) const {
      model->Post({rank, member, context}, {counter, -1, 0, to});
    }
    void PutAndSignal(int context, int member, int counter, uint64_t to, uint64_t, uint64_t bytes,
                      int signal, uint64_t rise) const {
      model->Post({rank, member, context},
                  {counter, signal, rise, bytes == 0 ? std::nullopt : std::optional(to)});
    }
    uint64_t ReadSignal(int context, int signal) const {
      return model->signals_[{rank, context, signal}];
    }
    uint64_t ReadCounter(int context, int counter) const {
      return model->counters_[{rank, context, counter}];
    }
  };

  /// The model is also the team of all ranks.
  static int block() { return 0; }
  uint64_t Now() const { return now_; }
  void Pause(uint64_t) {
    now_ += kTickNs;
    if (meanwhile_) std::exchange(meanwhile_, nullptr)();
    for (auto& [route, queue] : queues_) {
      if (now_ >= queue.held_until && !queue.operations.empty()) Move(route, queue);
    }
  }

  explicit GinModel(int ranks, Policy policy = Policy::kFail, uint32_t seed = 1,
                    int contexts = kContexts)
      : layout_{.ranks = ranks, .nodes = ranks, .policy = policy},
        contexts_(contexts),
        ranks_(ranks),
        random_(seed) {
    for (Rank& rank : ranks_) {
      rank.board->timeout_ns = 20'000'000;
      for (uint64_t peer = 0; peer < ranks_.size(); ++peer) {
        rank.links.insert(rank.links.end(), contexts, {.member = peer + 1});
        rank.control->nodes.of[peer] = static_cast<int16_t>(peer);
      }
    }
  }

  Board& board(int rank) { return *ranks_[rank].board; }
  GinLink* links(int rank, int peer) { return &ranks_[rank].links[peer * contexts_]; }
  GinPortOver<Net> port(int rank) {
    return {{this, rank}, links(rank, 0), contexts_, GinCredits::ForDepth(kDepth)};
  }
  /// Each rank is a node.
  View view(int rank) {
    return {.windows = reinterpret_cast<std::byte*>(ranks_[rank].control.get()),
            .layout = layout_,
            .rank = rank,
            .board = &board(rank),
            .ranks_before = rank,
            .ranks_behind = layout_.ranks - rank - 1};
  }

  int ContextFor(int lane, int rank, int peer) {
    return port(rank).ContextFor(lane, rank, peer, ranks_[rank].control->nodes);
  }

  Queue& queue(int rank, int peer, int context) { return queues_[{rank, peer, context}]; }
  void Cut(int rank, int peer) {
    for (int context = 0; context < kContexts; ++context) {
      queue(rank, peer, context).held_until = UINT64_MAX;
    }
  }

  /// What another thread does during the next wait.
  void Meanwhile(std::function<void()> action) { meanwhile_ = std::move(action); }

  /// The offsets of the puts that have arrived at a rank.
  const std::vector<uint64_t>& arrived(int rank) const { return ranks_[rank].arrived; }
  /// Past kDepth, NCCL would have spun.
  int max_entries() const { return max_entries_; }

 private:
  using Key = std::array<int, 3>;

  struct Rank {
    std::unique_ptr<Control> control = std::make_unique<Control>();
    std::unique_ptr<Board> board = std::make_unique<Board>();
    std::vector<GinLink> links;
    std::vector<uint64_t> arrived;
  };

  /// Entries become free in order.
  void Post(Key route, Operation operation) {
    std::deque<Operation>& operations = queues_[route].operations;
    operations.push_back(operation);
    const auto held = operations.end() - std::ranges::find(operations, false, &Operation::finished);
    max_entries_ = std::max(max_entries_, static_cast<int>(held) * kEntriesOfOperation);
  }

  /// A put finishes, and later arrives, in any order. A signal does both at once, behind all.
  void Move(Key route, Queue& queue) {
    const auto [rank, peer, context] = route;
    std::deque<Operation>& operations = queue.operations;
    for (size_t i = queue.first_is_stuck ? 1 : 0; i < operations.size(); ++i) {
      Operation& operation = operations[i];
      const bool put = operation.signal < 0;
      if (operation.arrived || (!put && i != 0) || random_() % (operation.finished ? 8 : 2) != 0) {
        continue;
      }
      if (operation.to && (operation.finished || !put))
        ranks_[peer].arrived.push_back(*operation.to);
      if (!put) signals_[{peer, context, operation.signal}] += operation.rise;
      if (!operation.finished) ++counters_[{rank, context, operation.counter}];
      operation.arrived = operation.finished || !put;
      operation.finished = true;
    }
    while (!operations.empty() && operations.front().arrived) operations.pop_front();
  }

  const WindowLayout layout_;
  const int contexts_;
  std::vector<Rank> ranks_;
  std::minstd_rand random_;
  std::function<void()> meanwhile_;
  uint64_t now_ = 0;
  int max_entries_ = 0;
  std::map<Key, Queue> queues_;
  std::map<Key, uint64_t> signals_;
  std::map<Key, uint64_t> counters_;
};

}  // namespace expertd::test
