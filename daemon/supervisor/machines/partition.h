// Which side goes on when daemons that have gone on without each other meet again.
#pragma once

#include <string>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

std::string PackSide(const RankSet& side, int ranks);
/// Whether the report's sender goes on with the rank.
bool InSide(const v1::Report& report, int rank);
RankSet SideOf(const v1::Report& report, int ranks);

enum class Reaction {
  /// The sender is on this side, or on one that this site can join with all it knows.
  kMerge,
  /// Its side prevails, and this site's findings or epoch stand against it.
  kYield,
  /// This side prevails, and goes on without the sender's ranks.
  kWriteOff,
  /// Other daemons will settle it, or the sender's is about to give way.
  kIgnore,
};

/// The side with more ranks prevails, whichever has been reset more often. Of equal sides, that
/// with the lowest rank does. Ranks give way only to a daemon that speaks for ranks of its own.
Reaction WeighSides(const GroupState& state, const v1::Report& report);

}  // namespace expertd
