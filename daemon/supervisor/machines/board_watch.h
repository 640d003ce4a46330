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
  /// The oldest failure on the board that breaks the group.
  std::optional<Fault> failure;
  absl::Duration timeout;
  bool engine_stopped = false;
  /// How long the worker has been stopped: 0 if it runs, and empty if this sample cannot tell.
  std::optional<absl::Duration> worker_stopped;
  /// Whether its operations have been cancelled, as its membership is ending.
  bool cancelled = false;
};

/// Compares successive samples of one board, to time how long each word has been unchanged.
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
    /// When the first long wait since the last change of `posted` began.
    absl::Time held_since = absl::InfiniteFuture();
  };

  std::array<Lane, kLanes> lanes_;
  absl::Time last_wait_;
};

}  // namespace expertd
