#include "kernels/cuda/gin_kernels.h"
#include "kernels/cuda/gin_port.cuh"
#include "kernels/cuda/relay_server.cuh"

namespace expertd::gpu {
namespace {

__global__ void __launch_bounds__(kRelayThreads, 1)
    expertd_gin(const __grid_constant__ View view, const __grid_constant__ Service service,
                const __grid_constant__ GinPort port) {
  // By reference, or each thread would copy the device communicator to its stack.
  ServeRelayed<const GinPort&>(view, service, port);
}

}  // namespace

Kernel GinKernel() {
  return {reinterpret_cast<const void*>(expertd_gin), kRelayThreads, sizeof(RelayServerMemory)};
}

}  // namespace expertd::gpu
