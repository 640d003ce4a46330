// The kernels of the low-latency protocol, in the inline placement.
//
// A small operation's time goes into its instructions. So the calls that servers make have kernels
// of their own, in which the compiler knows the layout, the phase and which options are off. They
// are the same source as the general kernels.
#include <cstring>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/low_latency_team.cuh"
#include "kernels/low_latency/run.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = kLowLatencyWarps * kLanesOfWarp;

/// Each case overwrites what it knows of a command, and serves the commands that this leaves as
/// they are.
struct AnyCall {
  EXPERTD_HD static void Fix(Op, Command&, Policy&) {}
};

template <Layout kLayout, Phase kPhase, Policy kPolicy = Policy::kFail>
struct UsualCall {
  EXPERTD_HD static void Fix(Op op, Command& command, Policy& policy) {
    policy = kPolicy;
    command.shape.layout = kLayout;
    command.phase = kPhase;
    command.in_place = command.after_count = 0;
    command.shape.hidden &= ~15;
    command.x_stride &= ~15;
    command.scale_layout = static_cast<ScaleLayout>(Min(
        static_cast<uint32_t>(command.scale_layout), static_cast<uint32_t>(ScaleLayout::kUe8m0)));
    command.buffers[kXWeights] = 0;
    command.buffers[kBias0] = command.buffers[kBias1] = 0;
    if (kLayout == Layout::kExpert) {
      command.buffers[kOutIds] = command.buffers[kOutWeights] = 0;
      command.buffers[kExpertEnds] = 0;
      if (op == Op::kDispatch) command.buffers[kWeights] = 0;
      if (op == Op::kCombine) command.sum = SumOrder::kBiasesLast;
    } else if (op == Op::kCombine) {
      command.buffers[kIds] = command.buffers[kWeights] = command.buffers[kOutWeights] = 0;
      command.sum = SumOrder::kBiasesFirst;
    }
  }
};

template <Op kOp, class Call>
__device__ __forceinline__ void RunInline(const View& given_view, const Command& given,
                                          const Geometry& geometry) {
  LowLatencyTeam team;
  low_latency::Shared& shared = *ptx::KeepInRegister(&team.low_latency_memory(), given.reserved[0]);
  Command command = given;
  command.op = kOp;
  View view = given_view;
  Call::Fix(kOp, command, view.layout.policy);
  low_latency::Prepare(team, view, command, given_view, given, geometry, shared);
  ptx::AwaitEarlierKernel();
  low_latency::Execute<kOp>(team, view, command, geometry, shared);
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

template <class Call>
bool Serves(const Command& command, Policy policy) {
  Command fixed = command;
  Policy fixed_policy = policy;
  Call::Fix(command.op, fixed, fixed_policy);
  return fixed_policy == policy && std::memcmp(&fixed, &command, sizeof command) == 0;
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
