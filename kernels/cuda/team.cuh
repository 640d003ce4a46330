#pragma once

#include "kernels/cuda/rows.cuh"

namespace expertd::gpu {

constexpr int kThreads = kMaxWarps * kLanesOfWarp;

/// The threads of a kernel, with nothing of their own.
template <int kWarps>
struct ThreadsOf {
  __device__ static int block() { return blockIdx.x; }
  __device__ static int blocks() { return gridDim.x; }
  __device__ static int thread() { return threadIdx.x; }
  __device__ static int threads() { return kWarps * kLanesOfWarp; }
  __device__ static int warp() { return threadIdx.x / kLanesOfWarp; }
  __device__ static int warps() { return kWarps; }
  __device__ static int lanes() { return kLanesOfWarp; }

  __device__ static void Sync() { __syncthreads(); }
  __device__ static bool SyncAny(bool value) { return __syncthreads_or(value) != 0; }
  __device__ static void SyncWarp() { __syncwarp(); }

  __device__ static uint64_t Now() { return ptx::NowNs(); }
  __device__ static void Pause(uint64_t) {}
};

using Threads = ThreadsOf<kMaxWarps>;

template <int kWarps, class Block>
struct SharedMemoryOf {
  union alignas(128) {
    std::byte stages[kWarps][kStageBytes];
    PlanScratch plan;
  };
  Block block;
  uint64_t barriers[kWarps];
};

/// The grid of a kernel that runs commands. It must pass a block barrier before it moves a row.
template <int kWarps, class Block>
class TeamOf : public ThreadsOf<kWarps>, public RowMovers {
 public:
  using Memory = SharedMemoryOf<kWarps, Block>;

  __device__ explicit TeamOf(Memory& shared)
      : RowMovers(shared.stages[ThreadsOf<kWarps>::warp()],
                  &shared.barriers[ThreadsOf<kWarps>::warp()]),
        shared_(shared) {}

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
  /// No earlier, or the next kernel could take SMs that a peer on the same GPU needs to answer.
  __device__ static void NearsEnd() { ptx::LetNextKernelStart(); }

  __device__ PlanScratch& plan_scratch() const { return shared_.plan; }

 private:
  Memory& shared_;
};

using Team = TeamOf<kMaxWarps, BlockState>;
using SharedMemory = Team::Memory;

}  // namespace expertd::gpu
