#pragma once

#include <array>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/abi/board.h"

namespace expertd::client {

constexpr int kAllLanes = -1;

/// Sorts the failures on a rank's board by lane, so that each lane's thread gets its own.
class FailureInbox {
 public:
  struct Waiting {
    bool operator==(const Waiting&) const = default;

    /// Unique among the rank's failures, across resets too.
    uint64_t number;
    int lane;
  };

  explicit FailureInbox(Board& board) : board_(board) {}

  /// The first failure of `lane`, or of kAllLanes, since the last call. Later failures are dropped.
  std::optional<Failure> Take(int lane) ABSL_LOCKS_EXCLUDED(mutex_);
  /// The earliest failure that Take() has yet to give.
  std::optional<Waiting> Oldest() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Follows a reset, which has cleared the board.
  void Clear() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Numbered {
    uint64_t number;
    Failure failure;
  };

  void Collect() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Board& board_;
  absl::Mutex mutex_;
  std::array<std::optional<Numbered>, kLanes> first_ ABSL_GUARDED_BY(mutex_);
  /// Entries of the board that have been read, but follow an entry that is still being written.
  std::array<bool, Board::kFailures> read_ ABSL_GUARDED_BY(mutex_){};
  uint64_t clears_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace expertd::client
