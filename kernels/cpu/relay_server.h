#pragma once

#include "kernels/cpu/thread_memory.h"
#include "kernels/relay/run.h"

namespace expertd::cpu {

/// One generation of a lane's persistent kernel, on the calling thread.
template <class Port>
void ServeRelayed(const View& view, const Service& service, Port port) {
  auto& memory = ThreadMemory<RelayBlock>::Own();
  Team team(&memory.scratch);
  expertd::ServeRelayed(team, port, view, service, memory.serve, memory.block);
}

}  // namespace expertd::cpu
