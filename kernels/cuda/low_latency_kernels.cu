// The kernels of the low-latency protocol, in the inline placement.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/low_latency_team.cuh"
#include "kernels/cuda/usual_calls.cuh"
#include "kernels/low_latency/run.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = kLowLatencyWarps * kWarpSize;

template <Op kOp, class Call>
__device__ __forceinline__ void RunInline(const View& view, const Command& given,
                                          const Geometry& geometry) {
  LowLatencyTeam team;
  low_latency::Shared& shared = *ptx::KeepInRegister(&team.low_latency_memory(), given.reserved[0]);
  Command command = given;
  command.op = kOp;
  command.starts = 0;
  Policy policy = view.layout.policy;
  Call::Fix(kOp, command, policy);
  const low_latency::Call call{view, given, geometry, command, policy == Policy::kMask};
  low_latency::Prepare(team, call, shared);
  ptx::AwaitEarlierKernel();
  low_latency::Execute<kOp>(team, call, shared);
}

template <class Call>
__global__ void __launch_bounds__(kThreads, 1)
    expertd_low_latency_dispatch(const __grid_constant__ View view,
                                 const __grid_constant__ Command command,
                                 const __grid_constant__ Geometry geometry) {
  RunInline<Op::kDispatch, Call>(view, command, geometry);
}

template <class Call>
__global__ void __launch_bounds__(kThreads, 1)
    expertd_low_latency_combine(const __grid_constant__ View view,
                                const __grid_constant__ Command command,
                                const __grid_constant__ Geometry geometry) {
  RunInline<Op::kCombine, Call>(view, command, geometry);
}

template <class Call>
Kernel KernelOf(Op op, size_t shared_bytes) {
  return {op == Op::kDispatch ? reinterpret_cast<const void*>(expertd_low_latency_dispatch<Call>)
                              : reinterpret_cast<const void*>(expertd_low_latency_combine<Call>),
          kThreads, shared_bytes, true};
}

template <class... Calls>
struct Kernels {
  static std::vector<Kernel> All() {
    return {KernelOf<Calls>(Op::kDispatch, sizeof(low_latency::Shared))...,
            KernelOf<Calls>(Op::kCombine, sizeof(low_latency::Shared))...};
  }

  static Kernel First(const Command& command, Policy policy, size_t shared_bytes) {
    Kernel kernel{};
    ((Serves<Calls>(command, policy) &&
      (kernel = KernelOf<Calls>(command.op, shared_bytes), true)) ||
     ...);
    return kernel;
  }
};

using AllKernels =
    Kernels<UsualCall<Layout::kExpert, Phase::kSend>, UsualCall<Layout::kExpert, Phase::kReceive>,
            UsualCall<Layout::kExpert, Phase::kBoth>, UsualCall<Layout::kToken, Phase::kBoth>,
            UsualCall<Layout::kExpanded, Phase::kBoth>,
            UsualCall<Layout::kExpert, Phase::kSend, Policy::kMask>,
            UsualCall<Layout::kExpert, Phase::kReceive, Policy::kMask>,
            UsualCall<Layout::kExpert, Phase::kBoth, Policy::kMask>, AnyCall>;

}  // namespace

std::vector<Kernel> LowLatencyKernels() { return AllKernels::All(); }

Kernel LowLatencyKernel(const View& view, const Command& command, const Geometry& geometry) {
  return AllKernels::First(command, view.layout.policy,
                           low_latency::Shared::bytes(view, command, geometry));
}

}  // namespace expertd::gpu
