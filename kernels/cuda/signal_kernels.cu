// The kernels that wait for the signals of a combine's rows. See kernels/protocol/signals.h.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/low_latency_team.cuh"
#include "kernels/low_latency/signalled_send.h"
#include "kernels/protocol/signal_gate.h"

namespace expertd::gpu {
namespace {

constexpr int kGateWarps = 8;
constexpr int kGateThreads = kGateWarps * kWarpSize;

__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    expertd_signalled_send(const __grid_constant__ View view, const __grid_constant__ Command given,
                           const __grid_constant__ Geometry geometry,
                           const __grid_constant__ RowSignals signals) {
  __shared__ low_latency::RowList list;
  LowLatencyTeam team;
  low_latency::Shared& shared = team.low_latency_memory();
  // The host always launches with these values. As constants, they let the compiler drop code.
  Command command = given;
  command.op = Op::kCombine;
  command.phase = Phase::kSend;
  command.shape.layout = Layout::kExpert;
  command.starts = command.in_place = command.after_count = 0;
  const low_latency::Call call{view, given, geometry, command};
  low_latency::Prepare(team, call, shared);
  ptx::AwaitEarlierKernel();
  low_latency::ExecuteSignalled(team, call, signals, shared, list);
}

__global__ void __launch_bounds__(kGateThreads)
    expertd_signal_gate(const __grid_constant__ View view, const __grid_constant__ Command command,
                        const __grid_constant__ Geometry geometry,
                        const __grid_constant__ RowSignals signals) {
  extern __shared__ GateState gate_state[];
  ThreadsOf<kGateWarps> team;
  ptx::AwaitEarlierKernel();
  RunGate(team, view, command, geometry, signals, *gate_state);
}

}  // namespace

Kernel SignalledSendKernel() {
  using low_latency::Shared;
  // A send half keeps nothing in the tables at the end of its shared memory.
  return {reinterpret_cast<const void*>(expertd_signalled_send), kLowLatencyThreads,
          offsetof(Shared, words), true};
}

Kernel SignalGateKernel() {
  return {reinterpret_cast<const void*>(expertd_signal_gate), kGateThreads, sizeof(GateState)};
}

}  // namespace expertd::gpu
