#include "kernels/cuda/low_latency_server.cuh"

namespace expertd::gpu {
namespace {

using FormsOnOneNode =
    Forms<LowLatencyTeam, UsualCall<Layout::kExpert, Phase::kBoth, Policy::kFail, true>,
          UsualCall<Layout::kExpert, Phase::kBoth>,
          UsualCall<Layout::kExpert, Phase::kBoth, Policy::kMask, true>, AnyCall>;

__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    expertd_low_latency_persistent(const __grid_constant__ View view,
                                   const __grid_constant__ Service service) {
  ServeLowLatency<FormsOnOneNode>(view, service);
}

}  // namespace

Kernel LowLatencyPersistentKernel(int ranks) {
  return LowLatencyServer(expertd_low_latency_persistent, ranks, false);
}

}  // namespace expertd::gpu
