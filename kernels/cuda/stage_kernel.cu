#include "kernels/cuda/copiers.cuh"
#include "kernels/cuda/kernels.h"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kCopierThreads, kCopierBlocksOfSm)
    expertd_stage(const __grid_constant__ StagePlan plan) {
  __shared__ StageScratch scratch;
  Copiers team;
  ptx::AwaitEarlierKernel();
  Stager<Copiers>(team, plan, scratch).Run();
}

}  // namespace

Kernel StageKernel() { return {reinterpret_cast<const void*>(expertd_stage), kCopierThreads, 0}; }

}  // namespace expertd::gpu
