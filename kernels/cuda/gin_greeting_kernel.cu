#include "kernels/cuda/gin_kernels.h"
#include "kernels/cuda/gin_port.cuh"
#include "kernels/net/gin_greeting.h"

namespace expertd::gpu {
namespace {

constexpr int kGreetingThreads = 128;

__global__ void expertd_gin_greeting(const __grid_constant__ GinPort port, int links,
                                     GinGreeting greeting, bool post) {
  for (int index = threadIdx.x; index < links; index += kGreetingThreads) {
    greeting.Step(port, index, post);
  }
}

}  // namespace

Kernel GinGreetingKernel() {
  return {reinterpret_cast<const void*>(expertd_gin_greeting), kGreetingThreads, 0};
}

}  // namespace expertd::gpu
