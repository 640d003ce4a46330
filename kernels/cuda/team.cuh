#pragma once

#include "kernels/cuda/rows.cuh"

namespace expertd::gpu {

constexpr int kThreads = kMaxWarps * kWarpSize;

/// What sm_90 and sm_100 give a block.
constexpr size_t kMaxSharedBytes = 227 << 10;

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
  using ThreadsOf<kWarps>::lane_id;

  __device__ explicit TeamOf(Memory& shared)
      : RowMovers(shared.stages[ThreadsOf<kWarps>::warp()],
                  &shared.barriers[ThreadsOf<kWarps>::warp()]),
        shared_(shared) {}

  __device__ PlanScratch& plan_scratch() const { return shared_.plan; }

 private:
  Memory& shared_;
};

using Team = TeamOf<kMaxWarps, BlockState>;
using SharedMemory = Team::Memory;

}  // namespace expertd::gpu
