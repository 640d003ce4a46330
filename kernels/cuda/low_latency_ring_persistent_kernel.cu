#include "kernels/cuda/low_latency_server.cuh"
#include "kernels/net/ring_port.h"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    expertd_low_latency_ring_persistent(const __grid_constant__ View view,
                                        const __grid_constant__ Service service) {
  ServeLowLatency<FormsOver<RingPort>>(view, service);
}

}  // namespace

Kernel LowLatencyRingPersistentKernel(int ranks) {
  return LowLatencyServer(expertd_low_latency_ring_persistent, ranks, true);
}

}  // namespace expertd::gpu
