// The grid and the body of the kernels that run a relayed group's commands.
#pragma once

#include "kernels/cuda/team.cuh"
#include "kernels/relay/run.h"

namespace expertd::gpu {

/// Fewer warps than other kernels have, to leave shared memory for the tables of 1,024 ranks.
constexpr int kRelayWarps = 12;
constexpr int kRelayThreads = kRelayWarps * kWarpSize;

class RelayTeam : public TeamOf<kRelayWarps, RelayBlock> {
 public:
  using TeamOf::TeamOf;

  __device__ static uint64_t ChunkBytes() { return kGpuChunkBytes; }

  __device__ __forceinline__ void SumRows(const WarpState& warp, int first, int values) {
    RowMovers::SumRows<true>(warp, first, values);
  }
};

struct RelayServerMemory {
  RelayTeam::Memory common;
  ServeState serve;
};

static_assert(sizeof(RelayServerMemory) <= kMaxSharedBytes);

/// One generation of a lane's persistent kernel. It has kRelayThreads threads in each block, and a
/// RelayServerMemory of dynamic shared memory.
template <class Port>
__device__ __forceinline__ void ServeRelayed(const View& view, const Service& service, Port port) {
  extern __shared__ RelayServerMemory server_memory[];
  RelayTeam team(server_memory->common);
  expertd::ServeRelayed(team, port, view, service, server_memory->serve,
                        server_memory->common.block);
}

}  // namespace expertd::gpu
