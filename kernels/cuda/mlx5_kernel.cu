#include "kernels/cuda/mlx5_kernels.h"
#include "kernels/cuda/relay_server.cuh"
#include "kernels/net/mlx5_port.h"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kRelayThreads, 1)
    expertd_mlx5(const __grid_constant__ View view, const __grid_constant__ Service service,
                 const __grid_constant__ mlx5::Port port) {
  ServeRelayed(view, service, port);
}

}  // namespace

Kernel Mlx5Kernel() {
  return {reinterpret_cast<const void*>(expertd_mlx5), kRelayThreads, sizeof(RelayServerMemory)};
}

}  // namespace expertd::gpu
