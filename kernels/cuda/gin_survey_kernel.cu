#include "kernels/cuda/gin_kernels.h"
#include "kernels/cuda/gin_port.cuh"

namespace expertd::gpu {
namespace {

constexpr int kSurveyThreads = 128;

__global__ void expertd_gin_survey(const __grid_constant__ GinPort port, int links) {
  for (int index = threadIdx.x; index < links; index += kSurveyThreads) port.Survey(index);
}

}  // namespace

Kernel GinSurveyKernel() {
  return {reinterpret_cast<const void*>(expertd_gin_survey), kSurveyThreads, 0};
}

}  // namespace expertd::gpu
