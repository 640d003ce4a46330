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

/// The ranks that a wait leads to, through the waits of each, until one waits for nobody or recurs.
std::vector<int> ChainOf(const GroupState& state, int rank, int lane);

/// Whether the awaited rank has long since sent what a wait is for, over the network.
bool IsUndelivered(const GroupState& state, int rank, int lane);

/// For how long the awaited rank has kept a wait's operation waiting. A kernel may wait for its
/// peers in turn, but all that have not posted the operation have been late from its first wait on.
absl::Duration LatenessOf(const GroupState& state, int rank, int lane);

/// A stopped or dead rank that may hold up the awaited one, as in an all-reduce of the workers'
/// own.
std::optional<int> HinderedBy(const GroupState& state, int rank, int lane, absl::Time now);

/// How late the awaited rank may be: the timeout, or less in a group that regroups after a loss.
absl::Duration PatienceOf(const GroupState& state, int rank, int lane, absl::Time now);

/// What is wrong, once a wait of one of this site's ranks has outlasted its patience. A rank is to
/// blame only if it has itself waited for nobody for as long, so one fault never looks like two.
std::optional<v1::Finding> Judge(const GroupState& state, int rank, int lane, absl::Time now);

struct Resolution {
  /// Which ends of the links that have failed to mask, so that few ranks are lost.
  std::vector<v1::Finding> findings;
  /// Whether one is a guess, which a third site's complaints could yet correct.
  bool doubtful = false;
};

Resolution ResolveComplaints(const GroupState& state);

}  // namespace expertd
