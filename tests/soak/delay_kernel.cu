#include "tests/soak/comparison.h"

namespace expertd::test {
namespace {

__global__ void soak_delay(uint64_t* state) { __nanosleep(DrawDelayNs(*state)); }

}  // namespace

gpu::Kernel DelayKernel() { return {reinterpret_cast<const void*>(soak_delay), 1, 0}; }

}  // namespace expertd::test
