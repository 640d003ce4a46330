#include "kernels/cuda/capture.h"

namespace expertd::gpu {

std::optional<GraphNode> LastCaptured(const Device& device, Stream stream) {
  // The default stream cannot be captured, and querying it could invalidate other captures.
  if (stream == nullptr) return std::nullopt;
  const Device::Scope scope(device);
  const Driver& driver = device.driver();
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t capture = 0;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  if (driver.cuStreamGetCaptureInfo(static_cast<CUstream>(stream), &status, &capture, nullptr,
                                    &nodes, &edges, &count) != CUDA_SUCCESS ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1) {
    return std::nullopt;
  }
  const GraphNode last{stream, capture, nodes[0]};
  if (driver.cuGraphNodeGetDependentNodes(nodes[0], nullptr, nullptr, &count) != CUDA_SUCCESS ||
      count != 0) {
    return std::nullopt;
  }
  return last;
}

absl::Status ReplaceKernel(GraphNode node, const Kernel& kernel, int blocks,
                           std::initializer_list<const void*> arguments) {
  const cudaKernelNodeParams parameters{.func = const_cast<void*>(kernel.function),
                                        .gridDim = dim3(blocks),
                                        .blockDim = dim3(kernel.threads),
                                        .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
                                        .kernelParams = const_cast<void**>(arguments.begin())};
  return Device::Check(
      cudaGraphKernelNodeSetParams(static_cast<cudaGraphNode_t>(node.node), &parameters),
      "change a captured kernel");
}

}  // namespace expertd::gpu
