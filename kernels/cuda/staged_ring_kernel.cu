// Copies a command's inputs in, and rings from whichever block finishes last. The others have
// exited by then, so the wait holds one SM, as a plain ringer's does. The kernel never lets its
// successor start early: that one's blocks would hold the SMs that the persistent kernel needs.
#include "kernels/cuda/copiers.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ringer.cuh"

namespace expertd::gpu {
namespace {

/// Whether every other block has finished. If so, their copies are ordered before this return.
__device__ bool FinishesLast(uint64_t& finished) {
  __syncthreads();
  if (gridDim.x == 1) return true;
  const bool last =
      threadIdx.x == 0 && AddAcquireRelease<Scope::kGpu>(finished, 1) == gridDim.x - 1;
  if (last) StoreRelaxed<Scope::kGpu>(finished, 0);
  return __syncthreads_or(last) != 0;
}

__global__ void __launch_bounds__(kCopierThreads, kCopierBlocksOfSm)
    expertd_staged_ring(const __grid_constant__ View view, const __grid_constant__ Command command,
                        const __grid_constant__ Staging staging, bool copies_back) {
  __shared__ StageScratch scratch;
  __shared__ RingState state;
  Copiers team;
  ptx::AwaitEarlierKernel();
  // As a loop, the second copy finds its instructions in the cache.
#pragma unroll 1
  for (bool rung = false;; rung = true) {
    Stager<Copiers>(team, rung ? staging.after : staging.before, scratch).Run();
    if (rung || !FinishesLast(*staging.finished)) return;
    if (team.warp() == 0) {
      __threadfence();
      Ringer ringer;
      Ring(ringer, view, command.lane, command, state);
    }
    if (!copies_back) return;
    __syncthreads();
    team = {0, 1};
  }
}

}  // namespace

Kernel StagedRingKernel() {
  return {reinterpret_cast<const void*>(expertd_staged_ring), kCopierThreads, 0};
}

}  // namespace expertd::gpu
