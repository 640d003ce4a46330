#include "kernels/cuda/gin_kernels.h"
#include "kernels/cuda/gin_port.cuh"
#include "kernels/cuda/low_latency_server.cuh"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    expertd_low_latency_gin(const __grid_constant__ View view,
                            const __grid_constant__ Service service,
                            const __grid_constant__ GinPort port) {
  ServeLowLatency<FormsOver<const GinPort&>>(view, service, &port);
}

}  // namespace

Kernel LowLatencyGinKernel(int ranks) {
  return LowLatencyServer(expertd_low_latency_gin, ranks, true);
}

}  // namespace expertd::gpu
