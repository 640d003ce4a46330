#pragma once

#include <array>
#include <optional>

#include "absl/time/time.h"
#include "expertd/v1/peer.pb.h"
#include "kernels/abi/board.h"

namespace expertd {

/// One look at a rank. The worker can write its board, so no value is to be trusted.
struct BoardSample {
  /// Reads the lanes and the failure.
  static BoardSample Of(const Board& board);

  std::array<Board::Lane, kLanes> lanes{};
  /// The oldest of those that break a group.
  std::optional<Fault> failure;
  absl::Duration timeout;
  bool engine_stopped = false;
  /// For how long its worker has been stopped, which is 0 if that runs. Empty if nothing is new.
  std::optional<absl::Duration> worker_stopped;
  /// Whether its operations have been cancelled, as its membership is ending.
  bool cancelled = false;
};

/// Takes the samples of one board, and so knows what has stood still on it.
class BoardWatch {
 public:
  explicit BoardWatch(absl::Time now = absl::InfinitePast()) : last_wait_(now) {}

  /// Sets the report's lanes, idle time and timeout, and whether its engine is stopped.
  void Take(const BoardSample& sample, int ranks, absl::Time now, v1::RankReport& report);

 private:
  /// A word, and when it was last seen to change.
  struct Seen {
    uint64_t value = 0;
    absl::Time changed = absl::InfinitePast();

    bool Update(uint64_t fresh, absl::Time now);
  };

  struct Lane {
    Seen waited;
    Seen finished;
    Seen posted;
    /// When the first long wait began that has been seen since `posted` changed.
    absl::Time held_since = absl::InfiniteFuture();
  };

  std::array<Lane, kLanes> lanes_;
  absl::Time last_wait_;
};

}  // namespace expertd
