#pragma once

#include <map>
#include <vector>

#include "daemon/supervisor/machines/actions.h"

namespace expertd {

/// Keeps the boards of this site's ranks in line with the state, and remembers what each has.
class BoardWriter {
 public:
  /// Starts tracking the rank's board, which is new or has been cleared for `epoch`.
  void Attach(int rank, uint64_t epoch = 0) { boards_[rank] = {.epoch = epoch}; }
  void Detach(int rank) { boards_.erase(rank); }
  /// Whether what the rank's board says is about this epoch.
  bool IsCurrent(const GroupState& state, int rank) const;

  /// Aborts the operations of each local rank that has reached STAGE_OUT.
  void Expel(Turn& turn);
  /// Writes a new epoch, a verdict and the gone ranks to the boards of the ranks that take part.
  void Update(Turn& turn);

 private:
  struct Written {
    uint64_t epoch = 0;
    bool expelled = false;
    bool verdict = false;
    /// How many entries of `gone_` have been written to the board.
    size_t gone = 0;
    uint64_t orders_stamp = 0;
    uint64_t waiting = UINT64_MAX;
  };

  void Update(Turn& turn, int rank, Written& board, uint64_t waiting) const;

  std::map<int, Written> boards_;
  /// The ranks that have gone in `epoch_`. The list only grows, as a board's bits stay set.
  uint64_t epoch_ = 0;
  std::vector<int> gone_;
  RankSet listed_;
};

}  // namespace expertd
