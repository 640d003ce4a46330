// The body of the persistent kernels of the low-latency protocol, in the daemon placement.
//
// The zeros that one command puts back in its inboxes need no extra fence before the next command:
// the blocks release Doorbell::done, the doorbell kernel acquires it, and that kernel ends before
// the next one rings.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/low_latency_team.cuh"
#include "kernels/cuda/usual_calls.cuh"
#include "kernels/low_latency/run.h"
#include "kernels/protocol/doorbell.h"

namespace expertd::gpu {

/// The kernel's forms are separate functions, which find their arguments here. If they were
/// inlined, the compiler would hoist all their invariants out of the serving loop, and spill
/// registers.
struct ServerMemory {
  View view;
  Service service;
  ServeState serve;
  uint32_t zero;
  /// The kernel's parameter, if its team has a port with any state.
  const void* port;

  __device__ static ServerMemory& Own() {
    __shared__ Unit units[CeilDiv(sizeof(ServerMemory), sizeof(Unit))];
    return *reinterpret_cast<ServerMemory*>(units);
  }
  __device__ static ServerMemory& InRegister() { return *ptx::KeepInRegister(&Own(), Own().zero); }
};

template <class Team>
constexpr bool kHasPortWithState = requires {
  requires !std::is_empty_v<decltype(Team::port)>;
};

template <class Team>
__device__ __forceinline__ Team TeamWith(const void* port) {
  if constexpr (kHasPortWithState<Team>) {
    return {{}, *static_cast<std::remove_reference_t<decltype(Team::port)>*>(port)};
  } else {
    return {};
  }
}

template <Op kOp, class Team, class Call>
__device__ __noinline__ void RunAs() {
  auto& [view, service, state, zero, port] = ServerMemory::InRegister();
  Team team = TeamWith<Team>(port);
  low_latency::Shared& shared = *ptx::KeepInRegister(&team.low_latency_memory(), zero);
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
  BeginCommand(team, view, service);
  low_latency::Prepare(team, call, shared);
  const bool whole = low_latency::Execute<kOp>(team, call, shared);
  EndCommand(team, view, service, state, whole ? 0 : Headway::kHalted);
}

/// Admitted::form is the number of a Call, from 1, and is negated for a combine.
template <class Team, class... Calls>
struct Forms {
  /// Checks a command that AdmitRepeat() did not admit. Returns its form, or 0 if it has ended.
  static __device__ __noinline__ int TakeAnew() {
    LowLatencyTeam team;
    auto& [view, service, state, zero, port] = ServerMemory::Own();
    Admitted* const admitted = TakeCommand(team, view, service, state);
    if (admitted == nullptr) return 0;
    if (team.thread() == 0) {
      int form = 0;
      ((++form, Serves<Calls>(admitted->command, view.layout.policy)) || ...);
      admitted->form = admitted->command.op == Op::kDispatch ? form : -form;
    }
    team.Sync();
    return admitted->form;
  }

  static __device__ __forceinline__ void Run(int form) {
    // The shuffle tells the compiler that `form` is warp-uniform.
    form = __shfl_sync(kAllLanes, form, 0);
    if (form > 0) {
      ((--form == 0 && (RunAs<Op::kDispatch, Team, Calls>(), true)) || ...);
    } else {
      ((++form == 0 && (RunAs<Op::kCombine, Team, Calls>(), true)) || ...);
    }
  }
};

/// One generation of a lane's persistent kernel, with kLowLatencyThreads threads in each block.
template <class AllForms>
__device__ __forceinline__ void ServeLowLatency(const View& view, const Service& service,
                                                const void* port = nullptr) {
  LowLatencyTeam team;
  ServerMemory& memory = ServerMemory::Own();
  if (team.thread() == 0) {
    memory.view = view;
    memory.service = service;
    memory.zero = 0;
    memory.port = port;
  }
  if (!BeginServing(team, view, service, memory.serve)) return;
  // As ServeWith(), but no variable lives across a call. It would spill to local memory, and each
  // poll of the doorbell empties the L1 cache.
  for (;;) {
    auto& [own_view, own_service, state, zero, own_port] = ServerMemory::InRegister();
    if (!AwaitCommand(team, own_view, own_service, state)) break;
    Admitted& admitted = state.admission.last.For(state.admission.rung);
    const bool repeats = AdmitRepeat(team, own_service, state.admission.rung, admitted);
    AllForms::Run(EXPERTD_RARELY(!repeats) ? AllForms::TakeAnew() : admitted.form);
  }
  EndServing(team, view, service, memory.serve);
}

/// The forms for a group that spans nodes, whose time is mostly the network's.
template <class Port>
using FormsOver = Forms<low_latency::WithPort<LowLatencyTeam, Port>,
                        UsualCall<Layout::kExpert, Phase::kBoth, Policy::kFail, true>, AnyCall>;

/// Describes `function`, which calls ServeLowLatency() for a group of so many ranks.
template <class Function>
Kernel LowLatencyServer(Function* function, int ranks, bool spans_nodes) {
  return {reinterpret_cast<const void*>(function), kLowLatencyThreads,
          low_latency::Shared::max_bytes(ranks, spans_nodes), true};
}

}  // namespace expertd::gpu
