// Runs one command by the protocol that its geometry names. This is for hosts; a GPU has kernels
// for each protocol.
#pragma once

#include "kernels/low_latency/run.h"
#include "kernels/protocol/doorbell.h"

namespace expertd {

/// Returns what low_latency::Execute() does.
template <class Team>
bool RunLowLatency(Team& team, const View& view, const Command& command, const Geometry& geometry) {
  low_latency::Shared& shared = team.low_latency_memory();
  const low_latency::Call call{view, command, geometry};
  low_latency::Prepare(team, call, shared);
  const bool whole = command.op == Op::kDispatch
                         ? low_latency::Execute<Op::kDispatch>(team, call, shared)
                         : low_latency::Execute<Op::kCombine>(team, call, shared);
  // The inboxes' zeros must be visible before the next header frees the inboxes, and here no kernel
  // boundary orders the two.
  team.Sync();
  if (team.thread() == 0) team.FenceUnits();
  return whole;
}

/// For a group on one node.
template <class Team>
bool Run(Team& team, const View& view, const Command& command, const Geometry& geometry,
         BlockState& block) {
  if (geometry.low_latency) return RunLowLatency(team, view, command, geometry);
  RunHighThroughput(team, view, command, geometry, block);
  return true;
}

template <class Team>
void Serve(Team& team, const View& view, const Service& service, ServeState& state,
           BlockState& block) {
  ServeWith(team, view, service, state, [&](const Admitted& admitted) {
    return Run(team, view, admitted.command, admitted.geometry, block);
  });
}

}  // namespace expertd
