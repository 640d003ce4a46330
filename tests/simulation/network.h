#pragma once

#include <optional>
#include <vector>

#include "tests/simulation/world.h"

namespace expertd::simulation {

/// The links between sites: one for the daemons' calls, and one for rows.
class Network {
 public:
  /// Each field counts the faults that hold it, so that faults can overlap.
  struct Trouble {
    /// Calls get no answer.
    int calls = 0;
    /// Some are dropped, and the rest may take seconds.
    int losses = 0;
    int rows = 0;
  };

  explicit Network(World& world);

  /// Adds `trouble` to both directions of each link between `some` sites and `others`, for a time.
  void Disturb(const std::vector<int>& some, const std::vector<int>& others, Trouble trouble,
               absl::Duration duration);

  /// How long a message takes, if it arrives. Messages overtake one another.
  std::optional<absl::Duration> Carry(int from, int to);
  /// The ranks whose rows do not reach a site.
  const RankSet& cut_off(int site) const { return cut_off_[site]; }

 private:
  void Add(const std::vector<int>& some, const std::vector<int>& others, Trouble trouble, int sign);

  World& world_;
  /// [from][to]
  std::vector<std::vector<Trouble>> links_;
  std::vector<RankSet> cut_off_;
};

}  // namespace expertd::simulation
