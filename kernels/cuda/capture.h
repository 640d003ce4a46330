// Looks into a CUDA graph, and changes it, while a stream is capturing it.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/host/backend.h"

namespace expertd::gpu {

/// As Backend::LastCaptured().
std::optional<GraphNode> LastCaptured(const Device& device, Stream stream);

/// Gives a kernel's node another kernel. It keeps its edges, and so starts early if it did before.
/// The device is current.
absl::Status ReplaceKernel(GraphNode node, const Kernel& kernel, int blocks,
                           std::initializer_list<const void*> arguments);

}  // namespace expertd::gpu
