#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"
#include "kernels/protocol/doorbell_kernel.h"

namespace expertd::gpu {
namespace {

struct Warp : ThreadsOf<1> {
  static constexpr bool kStartsEarly = true;

  __device__ static void AwaitTurn() { ptx::AwaitEarlierKernel(); }
  __device__ static void Sync() { __syncwarp(); }

  /// Relaxed order suffices: the stream's earlier writes are already visible on this GPU.
  __device__ static void PublishWord(uint64_t& word, uint64_t value) {
    StoreRelaxed<Scope::kGpu>(word, value);
  }
  __device__ static void Wake(uint64_t& word, uint64_t value) { RaiseRelaxed(word, value); }
};

__global__ void __launch_bounds__(kWarpSize)
    expertd_ring(const __grid_constant__ View view, const __grid_constant__ Ringing ringing) {
  __shared__ RingState state;
  Warp team;
  DoorbellKernel(team, view, ringing, state).Run();
}

}  // namespace

Kernel RingKernel() { return {reinterpret_cast<const void*>(expertd_ring), kWarpSize, 0}; }

}  // namespace expertd::gpu
