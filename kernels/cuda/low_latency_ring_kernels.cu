// The inline kernels of the low-latency protocol, for a group that spans nodes over the proxy's
// rings.
#include "kernels/cuda/low_latency_inline.cuh"
#include "kernels/net/ring_port.h"

namespace expertd::gpu {

std::vector<Kernel> LowLatencyRingKernels() { return FormsAcrossNodes<RingPort>::All(); }

Kernel LowLatencyRingKernel(const View& view, const Command& command, const Geometry& geometry) {
  return FormsAcrossNodes<RingPort>::For(view, command, geometry);
}

}  // namespace expertd::gpu
