// The kernels of the low-latency protocol in the inline placement, for any team.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/low_latency_team.cuh"
#include "kernels/cuda/usual_calls.cuh"
#include "kernels/low_latency/run.h"

namespace expertd::gpu {

template <Op kOp, class Team, class Call>
__device__ __forceinline__ void RunInline(const View& view, const Command& given,
                                          const Geometry& geometry) {
  Team team;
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

template <class Team, class Call>
__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    expertd_low_latency_dispatch(const __grid_constant__ View view,
                                 const __grid_constant__ Command command,
                                 const __grid_constant__ Geometry geometry) {
  RunInline<Op::kDispatch, Team, Call>(view, command, geometry);
}

template <class Team, class Call>
__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    expertd_low_latency_combine(const __grid_constant__ View view,
                                const __grid_constant__ Command command,
                                const __grid_constant__ Geometry geometry) {
  RunInline<Op::kCombine, Team, Call>(view, command, geometry);
}

/// A dispatch and a combine for each of the forms in `Calls`, of which the last must serve any
/// call.
template <class Team, class... Calls>
class InlineKernels {
 public:
  static std::vector<Kernel> All() {
    return {Of<Calls>(Op::kDispatch, sizeof(low_latency::Shared))...,
            Of<Calls>(Op::kCombine, sizeof(low_latency::Shared))...};
  }

  /// The first that serves the command.
  static Kernel For(const View& view, const Command& command, const Geometry& geometry) {
    const size_t shared_bytes = low_latency::Shared::bytes(view, command, geometry);
    Kernel kernel{};
    ((Serves<Calls>(command, view.layout.policy) &&
      (kernel = Of<Calls>(command.op, shared_bytes), true)) ||
     ...);
    return kernel;
  }

 private:
  template <class Call>
  static Kernel Of(Op op, size_t shared_bytes) {
    return {op == Op::kDispatch
                ? reinterpret_cast<const void*>(expertd_low_latency_dispatch<Team, Call>)
                : reinterpret_cast<const void*>(expertd_low_latency_combine<Team, Call>),
            kLowLatencyThreads, shared_bytes, true};
  }
};

/// The network takes most of the time, so only the expert layout has forms of its own.
template <class Port>
using FormsAcrossNodes = InlineKernels<
    low_latency::WithPort<LowLatencyTeam, Port>, UsualCall<Layout::kExpert, Phase::kSend>,
    UsualCall<Layout::kExpert, Phase::kReceive>, UsualCall<Layout::kExpert, Phase::kBoth>, AnyCall>;

}  // namespace expertd::gpu
