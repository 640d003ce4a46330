#include "kernels/cuda/mlx5_kernels.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/net/mlx5_port.h"

namespace expertd::gpu {
namespace {

struct Clock {
  __device__ static uint64_t Now() { return ptx::NowNs(); }
  __device__ static void Pause(uint64_t) {}
};

__global__ void expertd_mlx5_flush(mlx5::Port port, int ranks, uint64_t limit_ns, int* late) {
  Clock clock;
  *late = port.Flush(clock, ranks, limit_ns);
}

}  // namespace

Kernel Mlx5FlushKernel() { return {reinterpret_cast<const void*>(expertd_mlx5_flush), 1, 0}; }

}  // namespace expertd::gpu
