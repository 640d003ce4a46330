#include "kernels/cuda/kernels.h"
#include "kernels/cuda/team.cuh"
#include "kernels/run.h"

namespace expertd::gpu {
namespace {

struct PersistentMemory {
  SharedMemory common;
  ServeState serve;
};

static_assert(sizeof(PersistentMemory) <= kMostSharedBytes);
// LowLatencyTeam takes the start of the shared memory, where the stages are.
static_assert(sizeof(low_latency::Shared) <= sizeof(SharedMemory::stages));

__global__ void __launch_bounds__(kThreads, 1)
    expertd_persistent(const __grid_constant__ View view, const __grid_constant__ Service service) {
  extern __shared__ PersistentMemory shared[];
  Team team(shared->common);
  Serve(team, view, service, shared->serve, shared->common.block);
}

}  // namespace

Kernel PersistentKernel() {
  return {reinterpret_cast<const void*>(expertd_persistent), kThreads, sizeof(PersistentMemory)};
}

}  // namespace expertd::gpu
