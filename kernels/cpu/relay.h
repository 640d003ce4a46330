// Groups that span nodes, on the CPU and over the proxy's rings.
#pragma once

#include "kernels/abi/geometry.h"
#include "kernels/host/backend.h"

namespace expertd::cpu {

void RunOverRings(const View& view, const Command& command, const Geometry& geometry);
void ServeOverRings(const View& view, const Service& service);

}  // namespace expertd::cpu
