#include "kernels/cpu/relay.h"

#include "kernels/cpu/run_across_nodes.h"
#include "kernels/net/ring_port.h"

namespace expertd::cpu {

void RunOverRings(const View& view, const Command& command, const Geometry& geometry) {
  auto& memory = ThreadMemory<RelayBlock>::Own();
  Team team(&memory.scratch);
  RingPort port;
  RunAcrossNodes(team, port, view, command, geometry, memory.block);
}

void ServeOverRings(const View& view, const Service& service) {
  ServeAcrossNodes(view, service, RingPort());
}

}  // namespace expertd::cpu
