#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/supervisor/machines/explain.h"
#include "daemon/supervisor/machines/gossip.h"

namespace expertd {

/// A meeting tolerates a silent daemon for at least this long, since its supervisor may restart.
constexpr absl::Duration kLeastSilence = absl::Seconds(3);

/// Takes one rank into an epoch, in the same way for a join, a replacement and a reset. Its engine
/// quiesces, and it waits for the epoch to begin. Each rank that takes part then prepares its
/// window, all exchange endpoint addresses and connect, and none runs until all have connected. If
/// a rank is lost meanwhile, the rest start again.
class Meeting {
 public:
  struct Terms {
    Purpose purpose;
    absl::Duration timeout;
    absl::Time deadline;
    /// Until this time the rank waits for masked ranks to come back too.
    absl::Time patient_until = absl::InfinitePast();
    /// The masked ranks that this caller wants back, as in ResetRequest.wanted.
    RankSet wanted;
  };

  Meeting(Turn& turn, int rank, Terms terms);

  /// `endpoint_address` is the result of Task::Kind::kPrepare, and otherwise empty.
  void OnTaskDone(Turn& turn, absl::StatusOr<std::string> endpoint_address);
  /// Advances as far as the state allows. Only a `tick` is sure to check deadlines and losses.
  void Advance(Turn& turn, Gossip& gossip, bool tick);
  void Finish(Turn& turn, const absl::Status& status);
  /// Empty until the meeting has ended.
  const std::optional<absl::Status>& outcome() const { return outcome_; }

 private:
  enum class Phase {
    kQuiescing,
    kWaiting,
    kPreparing,
    kPrepared,
    kConnecting,
    kConnected,
    kPausing,
    kFinished,
  };

  void Quiesce(Turn& turn);
  void AwaitCall(Turn& turn, Gossip& gossip, bool tick);
  /// Stops waiting for the bystanders in `late`, which are masked already. Returns whether it did.
  bool GiveUpOnBystanders(Turn& turn, const std::vector<int>& late) const;
  /// `what` continues "has not ...".
  v1::Finding LateFinding(int other, const char* what) const;
  void Prepare(Turn& turn);
  /// Returns whether all who take part have come as far as this rank.
  bool AwaitOthers(Turn& turn, bool tick);
  void Connect(Turn& turn);
  void Run(Turn& turn);
  /// Retries the meeting if the error is transient and time is left. Otherwise ends it.
  void Fail(Turn& turn, const absl::Status& status);
  /// Gives up on `late` ranks, by masking them if the policy and their number allow it.
  absl::Status Overdue(Turn& turn, const std::vector<int>& late, const char* what);

  void Begin(Phase phase, absl::Time now);
  /// Whether the rank still takes part in the epoch for which it was called.
  bool Holds(const GroupState& state) const;
  bool HasReached(const GroupState& state, int other) const;
  absl::Duration StepLimit() const;

  const int rank_;
  Terms terms_;
  /// Whether this is a founder's join, which is never retried.
  const bool founds_;
  /// The limit up to which blocked peers can extend the deadline.
  const absl::Time last_deadline_;
  Phase phase_ = Phase::kQuiescing;
  absl::Time since_;
  std::optional<absl::Status> outcome_;
  uint64_t epoch_ = 0;
  /// A rank that was late at the last check. Between ticks, only its progress prompts a full check.
  int laggard_ = 0;
  /// When a rank was last seen to keep the epoch waiting.
  absl::Time last_late_ = absl::InfinitePast();
  bool has_masked_ = false;
  int failed_connections_ = 0;
  int failed_meetings_ = 0;
};

}  // namespace expertd
