// Daemons, and one group of workers on them that are processes of their own.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/fd.h"
#include "expertd/v1/admin.pb.h"
#include "tests/daemon/program.h"
#include "tests/recovery/script.h"
#include "tests/support/cluster.h"

namespace expertd::test {

/// Whether `condition` comes to hold within a minute.
bool Soon(const std::function<bool()>& condition);

/// One run of recovery_worker. It is killed if it outlives this object.
class Actor {
 public:
  explicit Actor(const std::function<void(Script&)>& set_up);
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  ~Actor();

  Script* operator->() const { return script_; }
  pid_t pid() const { return program_->pid(); }
  Program& program() { return *program_; }
  void Signal(int number) const;
  void Tell(Script::Order order, int64_t argument = 0) const;
  /// Waits for the worker's first error, and returns its newest.
  absl::Status AwaitError() const;

 private:
  const Fd file_;
  Script* script_;
  std::unique_ptr<Program> program_;
};

struct StageOptions {
  int nodes = 1;
  int ranks_each = 3;
  expertd_policy policy = EXPERTD_POLICY_MASK;
  expertd_placement placement = EXPERTD_PLACEMENT_INLINE;
  expertd_backend backend = EXPERTD_BACKEND_CPU;
  /// In force once all have joined. By default no test lasts as long.
  absl::Duration timeout = absl::Hours(1);
  absl::Duration regroup;
  bool recovers = true;
  /// Whether workers take steps from the start.
  bool steps = true;
  ClusterOptions cluster;
};

class Stage {
 public:
  static absl::StatusOr<std::unique_ptr<Stage>> Start(const StageOptions& options);

  const StageOptions& options() const { return options_; }
  int ranks() const { return static_cast<int>(actors_.size()); }
  int node_of(int rank) const { return rank / options_.ranks_each; }
  Cluster& cluster() { return *cluster_; }
  Actor& operator[](int rank) { return *actors_[rank]; }

  /// Returns once it is in force on all ranks.
  absl::Status SetTimeout(absl::Duration timeout) const;
  /// Starts a worker for a rank, in place of any other.
  void Cast(int rank);
  /// Waits until all ranks but those of `without`, which has a bit for each, have ended several
  /// more steps, the last of them without just those ranks.
  absl::Status AwaitSteps(uint64_t without = 0);
  /// Has all but those of `without` call reset, and waits for that.
  absl::Status Reset(uint64_t without = 0, int64_t wait_ms = 0);
  /// Results that have differed from the reference, in all runs of all workers.
  int64_t wrong() const;

  /// Empty if the daemon does not answer, or has no group.
  v1::StatusResponse Status(int node) const;
  v1::GroupStatus Group(int node) const;
  pid_t EnginePid(int rank) const;
  /// Kills a node's daemon and engines at one moment.
  void KillDaemon(int node);

  /// Notes what the test is about to do. Log() begins a few such marks back.
  void Mark(const std::string& what);
  /// What daemons and workers have printed, and how each sees the group now.
  std::string Log() const;

 private:
  struct Moment {
    std::string line;
    /// By node: the length of its log.
    std::vector<size_t> logged;
  };

  std::string ViewOf(int node) const;
  explicit Stage(StageOptions options) : options_(std::move(options)) {}

  const StageOptions options_;
  std::unique_ptr<Cluster> cluster_;
  std::vector<std::unique_ptr<Actor>> actors_;
  int64_t wrong_before_ = 0;
  std::deque<Moment> marks_;
};

constexpr uint64_t Bit(int rank) { return uint64_t{1} << rank; }

}  // namespace expertd::test
