#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/supervisor/machines/board_watch.h"
#include "daemon/supervisor/machines/gossip.h"

namespace expertd {

/// A transport's report that `rank` cannot reach `peer`. If the two are equal, it reaches nobody.
struct LinkError {
  int rank;
  int peer;
  uint64_t epoch;
  std::string message;
};

/// Follows the waits and the links of this site's ranks, asks other sites for evidence, and accuses
/// the ranks that blame.h finds at fault.
class Watchdog {
 public:
  /// Forgets what the rank's board has said.
  void Restart(int rank, absl::Time now) { ranks_[rank] = {.watch = BoardWatch(now)}; }
  void Observe(GroupState& state, int rank, const BoardSample& sample, absl::Time now);
  void OnLinkError(const GroupState& state, LinkError error, absl::Time now);

  /// Called before the rank resets or leaves. Under the policy `fail`, its last failure becomes the
  /// verdict. Otherwise ranks of other nodes would blame this rank for being gone.
  void TakeLastFailure(Turn& turn, int rank) const;

  /// Returns whether to tick again soon.
  bool Tick(Turn& turn, Gossip& gossip);

 private:
  struct Watched {
    BoardWatch watch;
    std::optional<Fault> failure;
    bool cancelled = false;
    /// By lane: when other sites were last asked for reports because of the lane's wait.
    std::array<absl::Time, kLanes> asked;
  };

  struct Doubt {
    LinkError error;
    absl::Time reported;
  };

  void WatchWait(Turn& turn, Gossip& gossip, int rank, int lane);
  /// Reports or dismisses a link error. Returns false while it needs a newer report from the peer.
  static bool Resolve(Turn& turn, Gossip& gossip, const Doubt& doubt);
  /// On the hub: decides which end of each failed link to mask.
  void Arbitrate(Turn& turn);
  void ListSlow(Turn& turn);

  std::map<int, Watched> ranks_;
  std::vector<Doubt> doubts_;
  std::optional<absl::Time> complaints_since_;
  /// By rank: until when it counts as slow.
  std::map<int, absl::Time> slow_until_;
};

}  // namespace expertd
