// As run.h, for a group that spans nodes.
#pragma once

#include "kernels/cpu/run.h"
#include "kernels/cpu/thread_memory.h"
#include "kernels/relay/run.h"

namespace expertd {

template <class Team, class Port>
bool RunAcrossNodes(Team& team, Port& port, const View& view, const Command& command,
                    const Geometry& geometry, RelayBlock& block) {
  if (geometry.low_latency) {
    low_latency::WithPort<Team, Port&> with_port{team, port};
    return RunLowLatency(with_port, view, command, geometry);
  }
  RunRelayed(team, port, view, command, geometry, block);
  return true;
}

namespace cpu {

/// One generation of a lane's persistent kernel, on the calling thread.
template <class Port>
void ServeAcrossNodes(const View& view, const Service& service, Port port) {
  auto& memory = ThreadMemory<RelayBlock>::Own();
  Team team(&memory.scratch);
  ServeWith(team, view, service, memory.serve, [&](const Admitted& admitted) {
    return RunAcrossNodes(team, port, view, admitted.command, admitted.geometry, memory.block);
  });
}

}  // namespace cpu
}  // namespace expertd
