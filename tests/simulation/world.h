// What the parts of a simulation share: its time, its dice, and the truth about each rank.
#pragma once

#include <functional>
#include <optional>
#include <queue>
#include <random>
#include <string>
#include <vector>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd::simulation {

using absl::Milliseconds;
using absl::Seconds;

/// The group of a run, and the habits of its workers.
struct Scenario {
  /// By rank.
  std::vector<int> site_of;
  bool masks = true;
  absl::Duration timeout = Seconds(2);
  /// Whether workers reset for a rank that waits while faults still strike.
  bool eager = false;
  /// Whether they also reset now and then while any rank is masked.
  bool restless = false;
  /// As JoinRequest's `regroup_ms`.
  absl::Duration regroup;
};

/// A rank's worker, its engine and its board.
struct Rank {
  enum class Worker { kNone, kJoining, kRunning, kFailed, kResetting };

  Worker worker = Worker::kNone;
  int pid = 0;
  /// Whether its daemon has given the worker the rank and not yet taken it back.
  bool attached = false;
  /// Until then the worker does nothing, and its wait stands still.
  absl::Time hung_until = absl::InfinitePast();
  /// If it hangs because its process is stopped: since when.
  std::optional<absl::Time> stopped_since;
  /// When it begins its next operation or reset, or is replaced.
  absl::Time acts_at;
  /// Since when it is in its operation or its meeting.
  absl::Time since;

  bool engine_lives = false;
  absl::Time engine_stopped_until = absl::InfinitePast();
  /// The epoch for which its window is prepared, and whether it has ended an operation in that.
  uint64_t epoch = 0;
  bool has_stepped = false;
  uint64_t next_sequence = 0;
  bool in_operation = false;
  RankSet arrived;
  /// If it has been stopped halfway through a post: whom that has reached.
  std::optional<RankSet> half_posted;
  /// The ranks that send it nothing, because their boards have it as gone.
  RankSet shunned_by;

  Board::Lane lane{};
  bool expelled = false;
  bool has_verdict = false;
  RankSet gone;
  uint64_t waiting = 0;
  std::optional<Fault> failure;
};

class World {
 public:
  World(Scenario scenario, uint64_t seed, bool traces);

  const Scenario& scenario() const { return scenario_; }
  int ranks() const { return static_cast<int>(ranks_.size()); }
  int sites() const { return static_cast<int>(ranks_of_.size()); }
  int site_of(int rank) const { return scenario_.site_of[rank]; }
  const RankSet& ranks_of(int site) const { return ranks_of_[site]; }
  Rank& rank(int rank) { return ranks_[rank]; }

  absl::Time now() const { return now_; }
  void At(absl::Time time, std::function<void()> event);
  void After(absl::Duration delay, std::function<void()> event) {
    At(now_ + delay, std::move(event));
  }
  /// Runs events in order of time, and of their making. It stops at a violation.
  void RunFor(absl::Duration duration);

  int Below(int count) { return static_cast<int>(dice_() % count); }
  bool OneIn(int count) { return Below(count) == 0; }
  absl::Duration Between(absl::Duration low, absl::Duration high);

  /// Adds to the history, which is printed if the run is traced.
  void Note(const std::string& text);
  /// A hash of the history.
  uint64_t digest() const { return digest_; }
  /// Keeps the first.
  void Violate(const std::string& text);
  const std::string& violation() const { return violation_; }

 private:
  struct Event {
    absl::Time time;
    uint64_t order;
    /// The queue gives its top only as a constant.
    mutable std::function<void()> run;

    bool operator<(const Event& other) const {
      return time != other.time ? time > other.time : order > other.order;
    }
  };

  const Scenario scenario_;
  const bool traces_;
  std::vector<Rank> ranks_;
  std::vector<RankSet> ranks_of_;
  std::mt19937_64 dice_;
  absl::Time now_;
  std::priority_queue<Event> events_;
  uint64_t made_ = 0;
  uint64_t digest_ = 0;
  std::string violation_;
};

}  // namespace expertd::simulation
