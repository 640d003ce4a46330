#pragma once

#include <map>
#include <utility>

#include "tests/simulation/audit.h"
#include "tests/simulation/network.h"

namespace expertd::simulation {

/// The ranks' operations, as boards show them. In each, a rank posts to all that are not gone, and
/// waits for all those. It gives up as kernels/protocol/wait.h does.
class Kernels {
 public:
  Kernels(World& world, const Network& network, Audit& audit);

  /// Lets each operation that is under way get as far as it can.
  void Advance();
  void Begin(int rank);
  /// Begins an operation whose post reaches only some ranks, until the rank goes on.
  void BeginHalfway(int rank);
  void Write(const action::Board& order);
  void ClearBoard(int rank);

 private:
  void Advance(int rank);
  /// The ranks that have posted an operation, of which some may have done so halfway.
  const RankSet& Posted(uint64_t epoch, uint64_t sequence);
  void End(Rank& rank, bool succeeds);

  World& world_;
  const Network& network_;
  Audit& audit_;
  RankSet all_;
  /// Both are for one Advance().
  std::map<std::pair<uint64_t, uint64_t>, RankSet> posted_;
  std::vector<int> halfway_;
};

/// Whether the rank's worker and engine both run.
inline bool IsAwake(const Rank& rank, absl::Time now) {
  return rank.hung_until <= now && rank.engine_stopped_until <= now;
}

}  // namespace expertd::simulation
