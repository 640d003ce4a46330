// Each block reads all ids and writes one rank's part of every output. So nothing is cleared
// beforehand and no block needs another. A cluster would read less, but it starts only when its
// blocks fit at once, and the SMs that it needs may be held by peers that wait for this rank.
#include <type_traits>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/team.cuh"
#include "kernels/host/tally.h"

namespace expertd::gpu {
namespace {

constexpr int kTallyThreads = 1024;
constexpr int kTallyWarps = kTallyThreads / kWarpSize;
constexpr int kLoadsInFlight = 8;

/// Writes an element of an output, or only notes whether it `differs`.
template <class T>
__device__ void Settle(const TallyJob& job, T& element, int value, bool& differs) {
  if (job.checked_ids == nullptr) {
    element = value;
  } else {
    differs |= element != value;
  }
}

/// Counts the ids from `first` to `first + experts` into `counts`, and returns how many tokens this
/// thread found to have any. A warp takes as many whole tokens at a time as it has lanes for.
template <class Id>
__device__ int CountIds(const TallyJob& job, int rank, int first, int experts, int32_t* counts,
                        bool& differs) {
  const int lane = threadIdx.x % kWarpSize;
  const int warp_tokens = kWarpSize / job.topk;
  const int block_tokens = kTallyWarps * warp_tokens;
  const int k = lane % job.topk;
  const uint32_t token_lanes = k == 0 ? kAllLanes >> (kWarpSize - job.topk) << lane : 0;
  const int own = threadIdx.x / kWarpSize * warp_tokens + lane / job.topk;
  // The thread has a token in each tile that starts before this. Spare lanes have none.
  const int end = lane / job.topk < warp_tokens ? job.tokens - own : 0;
  const int stored_end = k == 0 && job.token_in_rank != nullptr ? end : 0;
  const Id* const ids = static_cast<const Id*>(job.ids);
  uint32_t id_at = own * job.topk + k;
  uint32_t flag_at = own * job.ranks + rank;
  int found = 0;
#pragma unroll 1
  for (int base = 0; base < job.tokens; base += kLoadsInFlight * block_tokens) {
    Id loaded[kLoadsInFlight];
#pragma unroll
    for (int n = 0; n < kLoadsInFlight; ++n, id_at += block_tokens * job.topk) {
      loaded[n] = base + n * block_tokens < end ? __ldcg(ids + id_at) : -1;
    }
#pragma unroll
    for (int n = 0; n < kLoadsInFlight; ++n, flag_at += block_tokens * job.ranks) {
      using Unsigned = std::make_unsigned_t<Id>;
      const Unsigned expert = static_cast<Unsigned>(loaded[n]) - first;
      const bool here = expert < static_cast<Unsigned>(experts);
      if (here) atomicAdd(&counts[static_cast<uint32_t>(expert)], 1);
      const int goes = (__ballot_sync(kAllLanes, here) & token_lanes) != 0 ? 1 : 0;
      found += goes;
      if (base + n * block_tokens < stored_end)
        Settle(job, job.token_in_rank[flag_at], goes, differs);
    }
  }
  return found;
}

template <class Id>
__device__ void TallyOf(const TallyJob& job, const ExpertMap& map) {
  __shared__ int32_t counts[kMaxExperts];
  __shared__ int32_t tokens;
  bool differs = false;
#pragma unroll 1
  for (int rank = blockIdx.x; rank < job.ranks; rank += gridDim.x) {
    const int first = map.first(rank);
    const int experts = map.count(rank);
    for (int i = threadIdx.x; i < experts; i += kTallyThreads) counts[i] = 0;
    if (threadIdx.x == 0) tokens = 0;
    __syncthreads();
    ptx::AwaitEarlierKernel();

    const int of_warp =
        __reduce_add_sync(kAllLanes, CountIds<Id>(job, rank, first, experts, counts, differs));
    if (threadIdx.x % kWarpSize == 0) atomicAdd(&tokens, of_warp);
    __syncthreads();

    if (job.rank_counts != nullptr && threadIdx.x == 0)
      Settle(job, job.rank_counts[rank], tokens, differs);
    for (int i = threadIdx.x; i < experts && job.expert_counts != nullptr; i += kTallyThreads) {
      Settle(job, job.expert_counts[first + i], counts[i], differs);
    }
  }
  if (job.checked_ids == nullptr) return;

  // Each block has a stretch of at least one id.
  differs = __syncthreads_or(differs) != 0;
  const int64_t ids = job.tokens * job.topk;
  const auto begin = static_cast<int>(ids * blockIdx.x / gridDim.x);
  const auto end = static_cast<int>(ids * (blockIdx.x + 1) / gridDim.x);
#pragma unroll kLoadsInFlight
  for (int i = begin + threadIdx.x; i < end; i += kTallyThreads) {
    static_cast<Id*>(job.checked_ids)[i] =
        differs ? kMiscountedId : __ldcg(static_cast<const Id*>(job.ids) + i);
  }
}

__global__ void __launch_bounds__(kTallyThreads)
    expertd_tally_ids(const __grid_constant__ TallyJob job, const __grid_constant__ ExpertMap map) {
  // A count usually follows, whose doorbell kernel can then keep or wake the engine's kernel.
  ptx::LetNextKernelStart();
  job.id_type == IdType::kInt64 ? TallyOf<int64_t>(job, map) : TallyOf<int32_t>(job, map);
}

}  // namespace

Kernel TallyKernel() {
  return {reinterpret_cast<const void*>(expertd_tally_ids), kTallyThreads, 0};
}

}  // namespace expertd::gpu
