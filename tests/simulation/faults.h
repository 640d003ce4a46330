#pragma once

#include <vector>

#include "tests/simulation/cluster.h"

namespace expertd::simulation {

/// Strikes a cluster, and tells its audit whom that makes suspect.
class Faults {
 public:
  explicit Faults(Cluster& cluster) : cluster_(cluster), world_(cluster.world()) {}

  /// Strikes once, or many times in quick succession, and runs until the last fault has passed.
  /// Returns how often it has struck.
  int RunEpisode();

  /// `halfway` lets a post of its reach only some ranks, unless it is in an operation.
  void KillWorker(int rank, absl::Duration downtime, bool halfway);
  void HangWorker(int rank, absl::Duration duration, bool halfway);
  void LoseNode(int site, absl::Duration downtime);

 private:
  /// Returns false if the group is not of a kind that the chosen fault can strike.
  bool Strike();
  /// Stops a worker's process. Another may then wait for it outside the group's operations.
  void StopWorker(int rank, absl::Duration duration, bool halfway);
  /// Kills a worker, after which another pauses for recovery.
  void KillAndPark(int rank, absl::Duration downtime);
  void KillEngine(int rank);
  void StopEngine(int rank, absl::Duration duration);
  void Mask(int rank, bool by_operator);
  void DisturbLink(Network::Trouble trouble);
  void Partition();

  /// Has the transports of some `finders` report that they no longer reach some of `lost`.
  void ReportLinks(const RankSet& finders, const RankSet& lost, absl::Duration within);
  void Suspect(int rank);
  int OtherThan(int rank);
  /// For a fault that stops a daemon's word. That alone masks nobody.
  void Silence(const RankSet& ranks);
  /// Mostly short, and otherwise up to well beyond the timeout.
  absl::Duration SomeTime();
  void Lasts(absl::Duration duration);

  Cluster& cluster_;
  World& world_;
  /// Whether the fault is the only one of its episode.
  bool alone_ = true;
  absl::Time over_at_;
};

}  // namespace expertd::simulation
