#pragma once

#include "kernels/cuda/kernels.h"

namespace expertd::bench {

/// As gpu::LowLatencyRingKernel(), but a kernel raises its peer's signal itself, in GPU memory. It
/// stands for a NIC that kernels drive, as with `gin` and `mlx5`, and that takes no time.
gpu::Kernel InstantKernel(const View& view, const Command& command, const Geometry& geometry);
std::vector<gpu::Kernel> InstantKernels();

}  // namespace expertd::bench
