#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"
#include "kernels/protocol/doorbell_kernel.h"

namespace expertd::gpu {
namespace {

struct Warp : ThreadsOf<1> {
  static constexpr bool kStartsEarly = true;

  __device__ static void AwaitTurn() { ptx::AwaitEarlierKernel(); }
  __device__ static void Nap() { __nanosleep(500); }
  __device__ static void Sync() { __syncwarp(); }

  /// Relaxed order suffices: the stream's earlier writes are already visible on this GPU.
  __device__ static void PublishWord(uint64_t& word, uint64_t value) {
    StoreRelaxed<Scope::kGpu>(word, value);
  }
  __device__ static void Wake(uint64_t& word, uint64_t value) { RaiseRelaxed(word, value); }
};

/// The wait for the previous kernel cannot be timed, so a second warp knocks meanwhile.
constexpr int kRingThreads = 2 * kWarpSize;

__global__ void __launch_bounds__(kRingThreads)
    expertd_ring(const __grid_constant__ View view, const __grid_constant__ Ringing ringing) {
  __shared__ RingState state;
  Warp team;
  if (threadIdx.x == 0) state.knocked = 0;
  __syncthreads();
  if (threadIdx.x < kWarpSize) return DoorbellKernel(team, view, ringing, state).Run();
  if (threadIdx.x == kWarpSize) Knocker(view, ringing, state.knocked).KnockAhead(team);
}

}  // namespace

Kernel RingKernel() { return {reinterpret_cast<const void*>(expertd_ring), kRingThreads, 0}; }

}  // namespace expertd::gpu
