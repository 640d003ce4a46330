#pragma once

#include "kernels/abi/atomics.h"
#include "kernels/cuda/ptx.cuh"

namespace expertd::gpu {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xffffffff;

/// The threads of a kernel, with nothing of their own.
template <int kWarps>
struct ThreadsOf {
  __device__ static int block() { return blockIdx.x; }
  __device__ static int blocks() { return gridDim.x; }
  __device__ static int thread() { return threadIdx.x; }
  __device__ static int threads() { return kWarps * kWarpSize; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int warps() { return kWarps; }
  __device__ static int lane_id() { return threadIdx.x % kWarpSize; }
  __device__ static int warp_size() { return kWarpSize; }

  __device__ static void Sync() { __syncthreads(); }
  __device__ static bool SyncAny(bool value) { return __syncthreads_or(value) != 0; }
  __device__ static void SyncWarp() { __syncwarp(); }

  __device__ static uint64_t Now() { return ptx::NowNs(); }
  __device__ static void Pause(uint64_t) {}

  template <class Test>
  __device__ static uint32_t IdsWhere(int topk, Test test) {
    return __ballot_sync(kAllLanes, lane_id() < topk && test(lane_id()));
  }
  __device__ static uint32_t IdsLike(int topk, const int32_t* values, int k) {
    return __match_any_sync(kAllLanes >> (kWarpSize - topk), values[k]);
  }

  template <class Get>
  __device__ static int OnOneLane(Get get) {
    return __shfl_sync(kAllLanes, lane_id() == 0 ? get() : 0, 0);
  }
  __device__ static void Announce(uint64_t& word, uint64_t value) { RaiseRelease(word, value); }
  __device__ static void Prefetch(const std::byte* address) { ptx::Prefetch(address); }
  /// Lets the stream's next kernel start. Any earlier, that kernel could take SMs that a peer on
  /// the same GPU needs to answer this rank.
  __device__ static void NearsEnd() { ptx::LetNextKernelStart(); }
};

}  // namespace expertd::gpu
