#include "kernels/cuda/kernels.h"
#include "kernels/cuda/low_latency_team.cuh"
#include "kernels/low_latency/run.h"

namespace expertd::gpu {
namespace {

constexpr int kWarps = LL_WARPS;
constexpr int kThreads = kWarps * kLanesOfWarp;

template <Op kOp>
__device__ __forceinline__ void RunInline(const View& view, const Command& command,
                                          const Geometry& geometry) {
  extern __shared__ low_latency::Shared shared[];
  LowLatencyTeam<kWarps> team;
  low_latency::Prepare<kOp>(team, view, command, geometry, *shared);
  ptx::AwaitEarlierKernel();
  low_latency::Execute<kOp>(team, view, command, geometry, *shared);
}

__global__ void __launch_bounds__(kThreads, LL_BLOCKS)
    expertd_low_latency_dispatch(const __grid_constant__ View view,
                                 const __grid_constant__ Command command,
                                 const __grid_constant__ Geometry geometry) {
  RunInline<Op::kDispatch>(view, command, geometry);
}

__global__ void __launch_bounds__(kThreads, LL_BLOCKS)
    expertd_low_latency_combine(const __grid_constant__ View view,
                                const __grid_constant__ Command command,
                                const __grid_constant__ Geometry geometry) {
  RunInline<Op::kCombine>(view, command, geometry);
}

}  // namespace

Kernel LowLatencyDispatchKernel() {
  return {reinterpret_cast<const void*>(expertd_low_latency_dispatch), kThreads,
          sizeof(low_latency::Shared), true};
}

Kernel LowLatencyCombineKernel() {
  return {reinterpret_cast<const void*>(expertd_low_latency_combine), kThreads,
          sizeof(low_latency::Shared), true};
}

}  // namespace expertd::gpu
