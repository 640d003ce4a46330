// Who is at fault, judged from what the boards of all nodes say.
#pragma once

#include <optional>
#include <vector>

#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// How often boards are read while some rank waits, and otherwise.
constexpr absl::Duration kBusyTick = absl::Milliseconds(10);
constexpr absl::Duration kIdleTick = absl::Milliseconds(50);

/// The wait on a lane, or null if there is none.
const v1::LaneReport* WaitOf(const GroupState& state, int rank, int lane);

/// The chain of ranks behind a wait, each waiting for the next, until one does not wait or recurs.
std::vector<int> ChainOf(const GroupState& state, int rank, int lane);

/// Whether the awaited rank, on another node, sent its data long ago and it has not arrived.
bool IsUndelivered(const GroupState& state, int rank, int lane);

/// How late the awaited rank is. A kernel waits for its peers one by one, so a peer that has not
/// posted the operation counts as late since the operation's first wait.
absl::Duration LatenessOf(const GroupState& state, int rank, int lane);

/// A stopped or dead rank that may block the awaited rank outside expertd, as in an all-reduce.
std::optional<int> HinderedBy(const GroupState& state, int rank, int lane, absl::Time now);

/// How late the awaited rank may be: the timeout, or less in a group that regroups after a loss.
absl::Duration PatienceOf(const GroupState& state, int rank, int lane, absl::Time now);

/// Finds the fault once a local rank's wait has outlasted PatienceOf(). A peer is blamed only if it
/// has not been blocked itself for that long, so one fault never looks like two.
std::optional<v1::Finding> Judge(const GroupState& state, int rank, int lane, absl::Time now);

struct Resolution {
  /// One finding for each rank to mask, chosen among the failed links' ends so that few are lost.
  std::vector<v1::Finding> findings;
  /// Whether any finding is a guess, which a third site's complaints could still correct.
  bool doubtful = false;
};

Resolution ResolveComplaints(const GroupState& state);

}  // namespace expertd
