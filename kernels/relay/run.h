// Runs one command of a relayed group on a team, over a port.
#pragma once

#include "kernels/protocol/doorbell.h"
#include "kernels/relay/combine.h"
#include "kernels/relay/dispatch.h"

namespace expertd {

/// Quiet, and then a step with nothing in it.
template <class Context>
EXPERTD_HD void RelayBarrier(Context& c) {
  if (c.sends()) {
    const bool quiets = c.leads() && c.team.thread() == 0;
    Settle(c, quiets ? c.port.Quiet(c.team, c.view, c.command.lane) : Revocation{});
    WriteBareControlMessages(c, {}, [](int) { return Extent{}; });
    GridArrive(c);
    Post(c, kHeaderBytes);
  }
  if (!c.receives()) return;
  FreeSlots(c, OpenStep(c, [](const Extent&) { return true; }), false);
  ++c.state.step;
}

/// As RunHighThroughput(), for a relayed group.
template <class Team, class Port>
EXPERTD_HD void RunRelayed(Team& team, Port& port, const View& view, const Command& command,
                           const Geometry& geometry, RelayBlock& block) {
  if (command.op == Op::kPing) return;
  const LaneState& state = view.control(view.rank).lanes[command.lane].state;
  RelayContext<Team, Port> c{{team, view, command, geometry, block, LoadLaneState(state)}, port};
  if (IsPipe(command.op)) return RunPipe(c, port);
  RunCollective(c, [&]() EXPERTD_INLINED {
    const bool dispatches = c.op() == Op::kDispatch || c.op() == Op::kCount;
    const int largest_batch = dispatches ? RelayDispatch(c) : 0;
    if (c.op() == Op::kCombine) RelayCombine(c);
    if (c.op() == Op::kBarrier) RelayBarrier(c);
    if (c.receives() && c.leads() && team.thread() == 0 && !c.broken) {
      StoreRelaxed(view.board->lanes[command.lane].finished,
                   PackProgress(c.op(), c.state.sequence));
    }
    return largest_batch;
  });
}

/// One generation of the relay protocol's persistent kernel.
template <class Team, class Port>
EXPERTD_HD void ServeRelayed(Team& team, Port& port, const View& view, const Service& service,
                             ServeState& state, RelayBlock& block) {
  ServeWith(team, view, service, state, [&](const Admitted& admitted) EXPERTD_INLINED {
    team.FenceRows();
    RunRelayed(team, port, view, admitted.command, admitted.geometry, block);
    return true;
  });
}

}  // namespace expertd
