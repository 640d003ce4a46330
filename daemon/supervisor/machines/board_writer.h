#pragma once

#include <map>
#include <vector>

#include "daemon/supervisor/machines/actions.h"

namespace expertd {

/// Keeps the boards of this site's ranks in line with the state, and remembers what each has.
class BoardWriter {
 public:
  /// The rank has a board that is new, or else has been cleared for `epoch`.
  void Attach(int rank, uint64_t epoch = 0) { boards_[rank] = {.epoch = epoch}; }
  void Detach(int rank) { boards_.erase(rank); }
  /// Whether what the rank's board says is about this epoch.
  bool IsCurrent(const GroupState& state, int rank) const;

  /// Tells the ranks that are out so.
  void Expel(Turn& turn);
  /// Tells those that take part of a new epoch, a verdict and ranks that are gone.
  void Update(Turn& turn);

 private:
  struct Written {
    uint64_t epoch = 0;
    bool expelled = false;
    bool verdict = false;
    /// How much of `gone_` it has.
    size_t gone = 0;
    uint64_t orders_stamp = 0;
    uint64_t waiting = UINT64_MAX;
  };

  void Update(Turn& turn, int rank, Written& board, uint64_t waiting) const;

  std::map<int, Written> boards_;
  /// The ranks that have gone in `epoch_`. A board cannot take one back.
  uint64_t epoch_ = 0;
  std::vector<int> gone_;
  RankSet listed_;
};

}  // namespace expertd
