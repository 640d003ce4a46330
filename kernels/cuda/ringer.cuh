#pragma once

#include "kernels/cuda/team.cuh"
#include "kernels/protocol/doorbell.h"

namespace expertd::gpu {

/// The first warp of a block, as the team of Ring().
struct Ringer : Threads {
  __device__ static int threads() { return kLanesOfWarp; }
  __device__ static void Sync() { __syncwarp(); }
  __device__ static bool SyncAny(bool value) {
    __syncwarp();
    return __any_sync(kAllLanes, value) != 0;
  }

  /// All that the stream has written is visible on this GPU before a kernel starts. A kernel that
  /// writes more must fence before it rings.
  __device__ static void PublishWord(uint64_t& word, uint64_t value) {
    StoreRelaxed<Scope::kGpu>(word, value);
  }
  __device__ static void Wake(uint64_t& word, uint64_t value) { StoreRelaxed(word, value); }
};

}  // namespace expertd::gpu
