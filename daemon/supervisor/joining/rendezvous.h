#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "daemon/peer/peers.h"
#include "daemon/supervisor/joining/pending_group.h"

namespace expertd {

/// Where the ranks of groups that span nodes find one another. It forgets a group once the group
/// has its table. It is thread-safe.
class Rendezvous {
 public:
  /// Claims a rank, and waits until all are claimed.
  absl::StatusOr<v1::Table> Enrol(const JoinPlan& plan, const v1::Enrolment& claim,
                                  absl::Time deadline, IsCancelled is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);

  /// Notes that a group runs at another daemon, at `address`. This lets a restarted rendezvous
  /// forward claims to the groups that formed at its predecessor.
  void Point(const std::string& group, const std::string& address)
      ABSL_LOCKS_EXCLUDED(pointers_mutex_);
  /// The address from a recent Point() for the group, or empty.
  std::string Whereabouts(const std::string& group) ABSL_LOCKS_EXCLUDED(pointers_mutex_);

 private:
  struct Gathering {
    explicit Gathering(const JoinPlan& founder) : pending(founder), tickets(founder.layout.ranks) {}

    PendingGroup pending;
    /// By rank: bumped when a claim is superseded, which ends the earlier claim's wait.
    std::vector<int> tickets;
    std::optional<absl::StatusOr<v1::Table>> outcome;
    Condition sealed;
  };

  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Gathering>> gatherings_ ABSL_GUARDED_BY(mutex_);
  /// A separate lock, since a waiting claim calls Whereabouts() with `mutex_` held.
  absl::Mutex pointers_mutex_;
  /// By group: an address, and when it was heard.
  std::map<std::string, std::pair<std::string, absl::Time>> pointers_
      ABSL_GUARDED_BY(pointers_mutex_);
};

}  // namespace expertd
