#pragma once

#include "kernels/cuda/rows.cuh"

namespace expertd::gpu {

constexpr int kThreads = kMaxWarps * kLanesOfWarp;

/// The threads of a kernel, with nothing of their own.
struct Threads {
  __device__ static int block() { return blockIdx.x; }
  __device__ static int blocks() { return gridDim.x; }
  __device__ static int thread() { return threadIdx.x; }
  __device__ static int threads() { return kThreads; }
  __device__ static int warp() { return threadIdx.x / kLanesOfWarp; }
  __device__ static int warps() { return kMaxWarps; }
  __device__ static int lanes() { return kLanesOfWarp; }

  __device__ static void Sync() { __syncthreads(); }
  __device__ static bool SyncAny(bool value) { return __syncthreads_or(value) != 0; }
  __device__ static void SyncWarp() { __syncwarp(); }

  __device__ static uint64_t Now() { return ptx::NowNs(); }
  __device__ static void Pause(uint64_t) {}
};

struct SharedMemory {
  union alignas(128) {
    std::byte stages[kMaxWarps][kStageBytes];
    PlanScratch plan;
  };
  BlockState block;
  uint64_t barriers[kMaxWarps];
};

/// The grid of a kernel that runs commands. It must pass a block barrier before it moves a row.
class Team : public Threads, public RowMovers {
 public:
  __device__ explicit Team(SharedMemory& shared)
      : RowMovers(shared.stages[warp()], &shared.barriers[warp()]), shared_(shared) {}

  template <class Test>
  __device__ static uint32_t IdsWhere(int topk, Test test) {
    return __ballot_sync(kAllLanes, lane() < topk && test(lane()));
  }
  __device__ static uint32_t IdsLike(int topk, const int32_t* values, int k) {
    return __match_any_sync(kAllLanes >> (kLanesOfWarp - topk), values[k]);
  }

  template <class Get>
  __device__ static int OnOneLane(Get get) {
    return __shfl_sync(kAllLanes, lane() == 0 ? get() : 0, 0);
  }
  __device__ static void Prefetch(const std::byte* address) { ptx::Prefetch(address); }

  __device__ PlanScratch& plan_scratch() const { return shared_.plan; }

 private:
  SharedMemory& shared_;
};

}  // namespace expertd::gpu
