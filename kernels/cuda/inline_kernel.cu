#include "kernels/cuda/kernels.h"
#include "kernels/cuda/team.cuh"
#include "kernels/protocol/run.h"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kThreads, 1)
    expertd_inline(const __grid_constant__ View view, const __grid_constant__ Command command,
                   const __grid_constant__ Geometry geometry) {
  extern __shared__ SharedMemory shared[];
  Team team(*shared);
  ptx::AwaitEarlierKernel();
  RunHighThroughput(team, view, command, geometry, shared->block);
}

}  // namespace

Kernel InlineKernel() {
  return {reinterpret_cast<const void*>(expertd_inline), kThreads, sizeof(SharedMemory)};
}

}  // namespace expertd::gpu
