// The persistent kernel of the low-latency protocol, in the daemon placement.
//
// It needs no fence between commands to put its marks back in time. Its blocks release
// Doorbell::done, the ringer acquires that, and the ringer's kernel ends before the next one rings.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/low_latency_team.cuh"
#include "kernels/cuda/usual_calls.cuh"
#include "kernels/low_latency/run.h"
#include "kernels/protocol/doorbell.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = kLowLatencyWarps * kLanesOfWarp;

/// The kernel's parts are functions of their own, which find their arguments here. Inlined, they
/// would have their invariants hoisted out of the serving loop, and would all spill.
struct ServerMemory {
  View view;
  Service service;
  ServeState serve;

  __device__ static ServerMemory& Own() {
    __shared__ Unit units[CeilDiv(sizeof(ServerMemory), sizeof(Unit))];
    return *reinterpret_cast<ServerMemory*>(units);
  }
};

template <Op kOp, class Call>
__device__ __noinline__ void RunAs() {
  LowLatencyTeam team;
  low_latency::Shared& shared = team.low_latency_memory();
  auto& [view, service, state] = ServerMemory::Own();
  Policy policy = view.layout.policy;
  const auto fixed = [&](Command command) EXPERTD_INLINED {
    command.op = kOp;
    Call::Fix(kOp, command, policy);
    return command;
  };
  // Where the phase is a constant, so is this address.
  const Admitted& admitted = state.admission.last.For(fixed(state.admission.rung));
  const Command known = fixed(admitted.command);
  const low_latency::Call call{view, admitted.command, admitted.geometry, known,
                               policy == Policy::kMask};
  low_latency::Prepare(team, call, shared);
  const bool whole = low_latency::Execute<kOp>(team, call, shared);
  EndCommand(team, view, service, state, whole ? 0 : Headway::kHalted);
}

template <class... Calls>
struct Forms {
  /// Sets Admitted::form to the number of the first that serves the command, from 1.
  static __device__ __noinline__ void Choose(Policy policy, Admitted& admitted) {
    __syncthreads();
    if (threadIdx.x == 0) ((++admitted.form, Serves<Calls>(admitted.command, policy)) || ...);
    __syncthreads();
  }

  /// Returns the next command's form, negated for a combine, or 0 once the kernel has parked.
  static __device__ __noinline__ int Next() {
    LowLatencyTeam team;
    auto& [view, service, state] = ServerMemory::Own();
    Admitted* const admitted = NextCommand(team, view, service, state);
    if (admitted == nullptr) return 0;
    if (EXPERTD_RARELY(admitted->form == 0)) Choose(view.layout.policy, *admitted);
    return admitted->command.op == Op::kDispatch ? admitted->form : -admitted->form;
  }

  static __device__ __forceinline__ void Run(int form) {
    if (form > 0) {
      ((--form == 0 && (RunAs<Op::kDispatch, Calls>(), true)) || ...);
    } else {
      ((++form == 0 && (RunAs<Op::kCombine, Calls>(), true)) || ...);
    }
  }
};

using AllForms = Forms<UsualCall<Layout::kExpert, Phase::kBoth, Policy::kFail, true>,
                       UsualCall<Layout::kExpert, Phase::kBoth>,
                       UsualCall<Layout::kExpert, Phase::kBoth, Policy::kMask, true>, AnyCall>;

__global__ void __launch_bounds__(kThreads, 1)
    expertd_low_latency_persistent(const __grid_constant__ View view,
                                   const __grid_constant__ Service service) {
  LowLatencyTeam team;
  ServerMemory& memory = ServerMemory::Own();
  if (team.thread() == 0) {
    memory.view = view;
    memory.service = service;
  }
  if (!BeginServing(team, view, service, memory.serve)) return;
  while (const int form = AllForms::Next()) AllForms::Run(form);
}

}  // namespace

Kernel LowLatencyPersistentKernel(int ranks) {
  return {reinterpret_cast<const void*>(expertd_low_latency_persistent), kThreads,
          low_latency::Shared::most_bytes(ranks), true};
}

}  // namespace expertd::gpu
