#include "kernels/cuda/kernels.h"
#include "kernels/cuda/team.cuh"
#include "kernels/staging/stage.h"

namespace expertd::gpu {
namespace {

/// Small blocks, so that several share each SM that the persistent kernels leave free.
constexpr int kCopierThreads = 256;
constexpr int kCopierBlocksOfSm = 4;

/// Blocks that run a StagePlan. They copy through registers, since TMA needs shared memory and
/// takes longer to start than a small piece takes to move.
struct Copiers {
  int own_block = blockIdx.x;
  int grid = gridDim.x;

  __device__ int block() const { return own_block; }
  __device__ int blocks() const { return grid; }
  __device__ static int thread() { return threadIdx.x; }
  __device__ static int threads() { return kCopierThreads; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int warps() { return kCopierThreads / kWarpSize; }
  __device__ static void Sync() { __syncthreads(); }

  __device__ static void CopyPiece(Strided to, Strided from, int bytes) {
    const uint64_t bits =
        reinterpret_cast<uint64_t>(to.base) | reinterpret_cast<uint64_t>(from.base) | bytes;
    if (bits % sizeof(uint4) == 0 && to.word_pitch == kWordBytes && from.word_pitch == kWordBytes) {
      CopyAs<uint4>(to.base, sizeof(uint4), from.base, sizeof(uint4), bytes / sizeof(uint4));
    } else {
      CopyAs<uint32_t>(to.base, to.word_pitch, from.base, from.word_pitch, bytes / kWordBytes);
    }
  }

 private:
  /// Issues all loads of a batch before its first store, so an aligned piece costs one latency.
  template <class T>
  __device__ static void CopyAs(std::byte* to, int64_t to_pitch, const std::byte* from,
                                int64_t from_pitch, int count) {
    constexpr int kInFlight = kPieceBytes / sizeof(uint4) / kWarpSize;
#pragma unroll 1
    for (int first = threadIdx.x % kWarpSize; first < count; first += kInFlight * kWarpSize) {
      T values[kInFlight] = {};
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int i = first + n * kWarpSize;
        if (i < count && from != nullptr) {
          values[n] = __ldcg(reinterpret_cast<const T*>(from + i * from_pitch));
        }
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int i = first + n * kWarpSize;
        if (i < count) __stcg(reinterpret_cast<T*>(to + i * to_pitch), values[n]);
      }
    }
  }
};

__global__ void __launch_bounds__(kCopierThreads, kCopierBlocksOfSm)
    expertd_stage(const __grid_constant__ StagePlan plan) {
  __shared__ StageScratch scratch;
  Copiers team;
  ptx::AwaitEarlierKernel();
  Stager<Copiers>(team, plan, scratch).Run();
}

}  // namespace

Kernel StageKernel() { return {reinterpret_cast<const void*>(expertd_stage), kCopierThreads, 0}; }

}  // namespace expertd::gpu
