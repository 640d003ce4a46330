// CUDA graphs: the caller's, while a stream is capturing them, and the engine's own.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/host/backend.h"

namespace expertd::gpu {

/// As Backend::LastCaptured().
std::optional<GraphNode> LastCaptured(const Device& device, Stream stream);

/// Launches one block of a kernel that calls ptx::AwaitEarlierKernel(), to start as early as it
/// can. In a graph that is when all blocks of the previous kernel have started, unless that kernel
/// is of its own kind. The device is current.
absl::Status LaunchAhead(const Device& device, const Kernel& kernel, Stream stream,
                         std::initializer_list<const void*> arguments);

/// Gives a kernel's node another kernel. It keeps its edges, and so starts early if it did before.
/// The device is current.
absl::Status ReplaceKernel(GraphNode node, const Kernel& kernel, int blocks,
                           std::initializer_list<const void*> arguments);

/// Queues work as a graph, again and again. Only the arguments of the work may change.
class Replay {
 public:
  Replay() = default;
  Replay(const Replay&) = delete;
  ~Replay();

  /// Captures what `queue` puts on the stream, and launches that. The device is current, and the
  /// last launch has ended.
  absl::Status Launch(cudaStream_t stream, absl::FunctionRef<absl::Status()> queue);

 private:
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace expertd::gpu
