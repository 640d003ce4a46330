// The ranks of several nodes in one process, each with its transport, driven through RingPort.
#pragma once

#include <mutex>

#include "daemon/transport/common/transport.h"
#include "kernels/protocol/port.h"

namespace expertd::test {

using Opener = std::function<absl::StatusOr<std::unique_ptr<Transport>>(const TransportContext&)>;

struct RigShape {
  /// Each node's number of ranks.
  std::vector<int> nodes = {1, 1};
  uint64_t slot_bytes = uint64_t{1} << 20;
  absl::Duration timeout = absl::Seconds(60);
  /// The number of each ring's first entry.
  uint64_t first_entry = 0;
  std::vector<int> masked;
};

class Rig {
 public:
  using LinkErrors = std::vector<std::pair<int, std::string>>;

  explicit Rig(RigShape shape);
  ~Rig() { CloseAll(); }

  /// Opens and connects all ranks that are not masked, on fresh windows and boards. An error is
  /// that of the lowest rank that has one.
  absl::Status Start(const Opener& open, absl::Duration limit = absl::Seconds(60));
  void Close(int rank) { ranks_[rank].transport.reset(); }
  void CloseAll();

  int ranks() const { return layout_.ranks; }
  const View& view(int rank) const { return ranks_[rank].view; }
  Transport& transport(int rank) const { return *ranks_[rank].transport; }
  LinkErrors link_errors(int rank) const;
  std::vector<std::string> warnings(int rank) const;

  /// Where `source` writes in other windows, and where it keeps what goes to `peer`.
  uint64_t inbox(int source, int lane = 0) const { return layout_.slot_offset(lane, 0, source); }
  uint64_t outbox(int peer, int lane = 0) const { return layout_.staging_offset(lane, 0, peer); }
  std::span<uint64_t> words(int rank, uint64_t offset, uint64_t bytes) const {
    return {At<uint64_t>(view(rank).window(rank), offset), bytes / sizeof(uint64_t)};
  }

  // Each returns false if it gave up.
  bool Put(int rank, const expertd::Put& put) const;
  bool Raise(int rank, int peer, uint64_t value, int lane = 0,
             Signal kind = Signal::kControlMessage) const;
  bool Quiet(int rank) const;
  bool AwaitSignal(int rank, int source, uint64_t value, int lane = 0,
                   Signal kind = Signal::kControlMessage) const;
  uint64_t ReadSignal(int rank, int source, int lane = 0,
                      Signal kind = Signal::kControlMessage) const;

 private:
  struct Rank {
    Fd window;
    Mapping windows;
    std::unique_ptr<Board> board = std::make_unique<Board>();
    View view{};
    LinkErrors errors;
    std::vector<std::string> warnings;
    std::unique_ptr<Transport> transport;
  };

  absl::Status Map();
  absl::Status Reset(Rank& rank);

  const RigShape shape_;
  const std::unique_ptr<Backend> backend_;
  WindowLayout layout_{};
  mutable std::mutex mutex_;
  std::vector<Rank> ranks_;
};

/// Calls body(index) for each index below `count`, all at once.
void InParallel(int count, const std::function<void(int)>& body);

}  // namespace expertd::test
