// The kernels of the transport `mlx5`.
#pragma once

#include "kernels/cuda/kernels.h"

namespace expertd::gpu {

/// The persistent kernel of each protocol. They take a View, a Service and an mlx5::Port.
Kernel Mlx5Kernel();
Kernel LowLatencyMlx5Kernel(int ranks);
/// Takes an mlx5::Port, the arguments of its Flush() as an int and a uint64_t, and where to put the
/// result. It runs as one block.
Kernel Mlx5FlushKernel();
/// Takes the arguments of mlx5::Greet(). It runs as one block, and never waits.
Kernel Mlx5GreetingKernel();

}  // namespace expertd::gpu
