#pragma once

#include <deque>

#include "tests/simulation/daemon.h"

namespace expertd::simulation {

/// One group on its daemons. Its workers run operations, reset when one fails or a rank waits, and
/// are replaced when they have died.
class Cluster {
 public:
  Cluster(Scenario scenario, uint64_t seed, bool traces);

  World& world() { return world_; }
  Network& network() { return network_; }
  Audit& audit() { return audit_; }
  Kernels& kernels() { return kernels_; }
  Daemon& daemon(int site) { return daemons_[site]; }
  Daemon& daemon_of(int rank) { return daemons_[world_.site_of(rank)]; }
  /// How many trades of reports all daemons have begun.
  int64_t calls() const;

  /// Has some ranks stop after the same operation.
  void Idle(const RankSet& ranks, absl::Duration duration);
  /// Keeps a worker that has died from being replaced.
  void Hold(int rank, absl::Duration duration);
  /// Notes that calls which a fault has lost, or doubts of a link, may be about for a while.
  void ExpectEchoes() { echoes_ = true; }
  /// Runs until the group is whole, which must not take long. Returns false if it is not, which is
  /// a violation unless all its workers have been lost.
  bool Mend();

 private:
  void Step();
  void Act(int rank);
  /// The operator unmasks a rank, if any is barred.
  void LiftBars();
  bool IsWhole();
  bool HasVeteran();

  World world_;
  Network network_;
  Audit audit_;
  Kernels kernels_;
  std::deque<Daemon> daemons_;
  std::vector<absl::Time> held_until_;
  RankSet idlers_;
  uint64_t idle_from_ = 0;
  bool echoes_ = false;
  bool mending_ = false;
};

}  // namespace expertd::simulation
