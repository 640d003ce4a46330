#include "kernels/cuda/kernels.h"
#include "kernels/cuda/team.cuh"
#include "kernels/protocol/doorbell.h"

namespace expertd::gpu {
namespace {

struct PersistentMemory {
  SharedMemory common;
  ServeState serve;
};

static_assert(sizeof(PersistentMemory) <= kMaxSharedBytes);

__global__ void __launch_bounds__(kThreads, 1)
    expertd_persistent(const __grid_constant__ View view, const __grid_constant__ Service service) {
  extern __shared__ PersistentMemory shared[];
  Team team(shared->common);
  ServeWith(team, view, service, shared->serve, [&](const Admitted& admitted) EXPERTD_INLINED {
    team.FenceRows();
    RunHighThroughput(team, view, admitted.command, admitted.geometry, shared->common.block);
    return true;
  });
}

}  // namespace

Kernel PersistentKernel() {
  return {reinterpret_cast<const void*>(expertd_persistent), kThreads, sizeof(PersistentMemory)};
}

}  // namespace expertd::gpu
