#pragma once

#include <optional>
#include <vector>

#include "daemon/supervisor/machines/actions.h"

namespace expertd {

/// A daemon that leaves a call unanswered for this long is silent.
constexpr absl::Duration kSilence = absl::Seconds(1);
/// The most heartbeat calls that a daemon makes in a second, however large the group.
constexpr int kHeartbeatsOfASecond = 8;

/// Decides when to exchange reports with each other site, and when a site counts as silent. At most
/// one call to a site is under way at a time.
class Gossip {
 public:
  explicit Gossip(int sites) : lines_(sites) {}

  /// Has the next Flush() call `site`, unless a call is under way or has begun within `interval`.
  void Ask(int site, absl::Duration interval);
  /// Asks each site that has neither reported nor failed a call since `start`. Returns whether
  /// there was any.
  bool AskAll(const GroupState& state, absl::Time start);
  /// Whether every site that is not silent has acknowledged `revision`.
  bool HasSpread(const GroupState& state, uint64_t revision) const;

  void Tick(Turn& turn);
  void OnAnswer(Turn& turn, const action::Call::Ticket& ticket,
                const absl::StatusOr<v1::Report>& answer);
  /// Makes the calls that are due.
  void Flush(Turn& turn);

 private:
  struct Line {
    std::optional<absl::Time> busy_since;
    absl::Time last_call = absl::InfinitePast();
    bool failed = false;
    /// The last revision that the site has acknowledged.
    uint64_t acknowledged = 0;
    absl::Duration asked = absl::InfiniteDuration();
  };

  void TickSilent(Turn& turn);

  std::vector<Line> lines_;
  absl::Time last_notice_ = absl::InfinitePast();
};

}  // namespace expertd
