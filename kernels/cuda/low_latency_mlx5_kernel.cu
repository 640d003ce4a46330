#include "kernels/cuda/low_latency_server.cuh"
#include "kernels/cuda/mlx5_kernels.h"
#include "kernels/net/mlx5_port.h"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    expertd_low_latency_mlx5(const __grid_constant__ View view,
                             const __grid_constant__ Service service,
                             const __grid_constant__ mlx5::Port port) {
  ServeLowLatency<FormsOver<const mlx5::Port&>>(view, service, &port);
}

}  // namespace

Kernel LowLatencyMlx5Kernel(int ranks) {
  return LowLatencyServer(expertd_low_latency_mlx5, ranks, true);
}

}  // namespace expertd::gpu
