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

/// Where the ranks of groups that span nodes find one another. It keeps nothing of a group once
/// that has its table. It is thread-safe.
class Rendezvous {
 public:
  /// Claims a rank, and waits until all are claimed.
  absl::StatusOr<v1::Table> Enrol(const JoinPlan& plan, const v1::Enrolment& claim,
                                  absl::Time deadline, IsCancelled is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);

  /// Notes that a group runs at `address`, of which this daemon is no part. So a rendezvous that
  /// has been lost with its node finds the groups that formed at it.
  void Point(const std::string& group, const std::string& address)
      ABSL_LOCKS_EXCLUDED(pointers_mutex_);
  /// Empty unless that has been heard lately.
  std::string Whereabouts(const std::string& group) ABSL_LOCKS_EXCLUDED(pointers_mutex_);

 private:
  struct Gathering {
    explicit Gathering(const JoinPlan& founder) : pending(founder), tickets(founder.layout.ranks) {}

    PendingGroup pending;
    /// By rank: how many claims have held it.
    std::vector<int> tickets;
    std::optional<absl::StatusOr<v1::Table>> outcome;
    Condition sealed;
  };

  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Gathering>> gatherings_ ABSL_GUARDED_BY(mutex_);
  /// A claim may ask for whereabouts while it waits.
  absl::Mutex pointers_mutex_;
  /// By group: an address, and when it was heard.
  std::map<std::string, std::pair<std::string, absl::Time>> pointers_
      ABSL_GUARDED_BY(pointers_mutex_);
};

}  // namespace expertd
