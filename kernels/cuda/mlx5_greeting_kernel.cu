#include "kernels/cuda/mlx5_kernels.h"
#include "kernels/net/mlx5_greeting.h"

namespace expertd::gpu {
namespace {

__global__ void expertd_mlx5_greeting(mlx5::Port port, int ranks, Greeting greeting) {
  mlx5::Greet(port, ranks, greeting);
}

}  // namespace

Kernel Mlx5GreetingKernel() { return {reinterpret_cast<const void*>(expertd_mlx5_greeting), 1, 0}; }

}  // namespace expertd::gpu
