// Runs one command of a group on one node, by the protocol that its geometry names.
#pragma once

#include "kernels/low_latency/run.h"
#include "kernels/protocol/doorbell.h"

namespace expertd {

/// team.ForLowLatency() gives the team of that protocol, whose shared memory may
/// overlap the row movers' own.
template <class Team>
EXPERTD_HD void Run(Team& team, const View& view, const Command& command, const Geometry& geometry,
                    BlockState& block) {
  if (!geometry.low_latency) return RunHighThroughput(team, view, command, geometry, block);
  auto&& units = team.ForLowLatency();
  low_latency::Shared& shared = units.low_latency_memory();
  low_latency::Prepare(units, view, command, view, command, geometry, shared);
  if (command.op == Op::kDispatch) {
    low_latency::Execute<Op::kDispatch>(units, view, command, geometry, shared);
  } else {
    low_latency::Execute<Op::kCombine>(units, view, command, geometry, shared);
  }
  // The marks must be back before the next header says so, and no kernel ends in between.
  team.Sync();
  if (team.thread() == 0) units.FenceUnits();
}

template <class Team>
EXPERTD_HD void Serve(Team& team, const View& view, const Service& service, ServeState& state,
                      BlockState& block) {
  ServeWith(team, view, service, state,
            [&](const Command& command, const Geometry& geometry)
                EXPERTD_INLINED { Run(team, view, command, geometry, block); });
}

}  // namespace expertd
