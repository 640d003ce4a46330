#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ringer.cuh"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kLanesOfWarp)
    expertd_ring(const __grid_constant__ View view, int lane,
                 const __grid_constant__ Command command) {
  __shared__ RingState state;
  Ringer team;
  ptx::AwaitEarlierKernel();
  Ring(team, view, lane, command, state);
}

}  // namespace

Kernel RingKernel() { return {reinterpret_cast<const void*>(expertd_ring), kLanesOfWarp, 0}; }

}  // namespace expertd::gpu
