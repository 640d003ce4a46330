#include "kernels/cuda/kernels.h"
#include "kernels/cuda/team.cuh"
#include "kernels/protocol/doorbell.h"

namespace expertd::gpu {
namespace {

struct Ringer : Threads {
  __device__ static int threads() { return kLanesOfWarp; }
  __device__ static void Sync() { __syncwarp(); }

  /// All that the stream has written is visible on this GPU before a kernel starts.
  __device__ static void PublishWord(uint64_t& word, uint64_t value) {
    StoreRelaxed<Scope::kGpu>(word, value);
  }
  __device__ static void Wake(uint64_t& word, uint64_t value) { StoreRelaxed(word, value); }
};

__global__ void __launch_bounds__(kLanesOfWarp)
    expertd_ring(const __grid_constant__ View view, int lane,
                 const __grid_constant__ Command command) {
  __shared__ RingState state;
  Ringer team;
  ptx::AwaitEarlierKernel();
  Ring(team, view, lane, command, state);
}

}  // namespace

Kernel RingKernel() { return {reinterpret_cast<const void*>(expertd_ring), kLanesOfWarp, 0}; }

}  // namespace expertd::gpu
