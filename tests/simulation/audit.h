#pragma once

#include <map>
#include <string>

#include "daemon/supervisor/machines/actions.h"
#include "tests/simulation/world.h"

namespace expertd::simulation {

/// Holds what daemons do against the truth. A rank is *innocent* unless a fault has struck it, its
/// daemon or one of its links since the group was last whole.
class Audit {
 public:
  explicit Audit(World& world) : world_(world), last_epochs_(world.ranks()) {}

  void Suspect(const RankSet& ranks) { suspects_ |= ranks; }
  /// The rank may be masked as a bystander, but no epoch may begin without it.
  void Park(int rank) { parked_[rank] = true; }
  /// A parked rank whose own reset has timed out has had its turn, and nobody waits for it again.
  void OnResetTimedOut(int rank) { parked_[rank] = false; }
  /// From now on, sides may run apart.
  void AllowSides() { sides_ = true; }
  void Acquit();

  /// No wrong blame. It comes before the write takes effect.
  void OnWrite(const GroupState& state, const action::Board& order);
  /// One history of epochs for each side.
  void OnJoin(int rank) { last_epochs_[rank] = 0; }
  void OnPrepare(int rank, const v1::Epoch& epoch);
  void OnConnect(int rank, const std::vector<std::string>& endpoint_addresses);
  void OnRun(int rank);
  /// Every wait ends: a kernel's by a verdict or a mask, and not by its own last resort.
  void OnGiveUp(int rank, int peer);
  void OnMeeting(int rank);

 private:
  bool Runs(int rank);

  World& world_;
  RankSet suspects_;
  RankSet parked_;
  bool sides_ = false;
  std::map<uint64_t, v1::Epoch> epochs_;
  std::vector<uint64_t> last_epochs_;
};

}  // namespace expertd::simulation
