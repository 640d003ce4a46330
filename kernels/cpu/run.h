// Runs one command of a group on one node, by the protocol that its geometry names. This is for
// hosts; a GPU has kernels for each protocol.
#pragma once

#include "kernels/low_latency/run.h"
#include "kernels/protocol/doorbell.h"

namespace expertd {

/// team.ForLowLatency() gives the low-latency team, whose shared memory may overlap the row
/// movers'. Returns what low_latency::Execute() does.
template <class Team>
EXPERTD_HD bool Run(Team& team, const View& view, const Command& command, const Geometry& geometry,
                    BlockState& block) {
  if (!geometry.low_latency) {
    RunHighThroughput(team, view, command, geometry, block);
    return true;
  }
  auto&& units = team.ForLowLatency();
  low_latency::Shared& shared = units.low_latency_memory();
  const low_latency::Call call{view, command, geometry};
  low_latency::Prepare(units, call, shared);
  const bool whole = command.op == Op::kDispatch
                         ? low_latency::Execute<Op::kDispatch>(units, call, shared)
                         : low_latency::Execute<Op::kCombine>(units, call, shared);
  // The inboxes' zeros must be visible before the next header frees the inboxes, and here no kernel
  // boundary orders the two.
  team.Sync();
  if (team.thread() == 0) units.FenceUnits();
  return whole;
}

template <class Team>
EXPERTD_HD void Serve(Team& team, const View& view, const Service& service, ServeState& state,
                      BlockState& block) {
  ServeWith(team, view, service, state, [&](const Admitted& admitted) {
    return Run(team, view, admitted.command, admitted.geometry, block);
  });
}

}  // namespace expertd
