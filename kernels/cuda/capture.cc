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
  const cudaKernelNodeParams parameters{
      .func = const_cast<void*>(kernel.function),
      .gridDim = dim3(blocks),
      .blockDim = dim3(kernel.threads),
      .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
      .kernelParams = const_cast<void**>(arguments.begin())};
  return Device::Check(
      cudaGraphKernelNodeSetParams(static_cast<cudaGraphNode_t>(node.node), &parameters),
      "change a captured kernel");
}

Replay::~Replay() {
  if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
}

absl::Status Replay::Launch(cudaStream_t stream, absl::FunctionRef<absl::Status()> queue) {
  EXPERTD_RETURN_IF_ERROR(Device::Check(
      cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capture a graph"));
  absl::Status captured = queue();
  cudaGraph_t graph = nullptr;
  captured.Update(Device::Check(cudaStreamEndCapture(stream, &graph), "capture a graph"));
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owned(graph, cudaGraphDestroy);
  EXPERTD_RETURN_IF_ERROR(captured);
  cudaGraphExecUpdateResultInfo result{};
  EXPERTD_RETURN_IF_ERROR(Device::Check(executable_ == nullptr
                                            ? cudaGraphInstantiate(&executable_, graph)
                                            : cudaGraphExecUpdate(executable_, graph, &result),
                                        "prepare a graph"));
  return Device::Check(cudaGraphLaunch(executable_, stream), "launch a graph");
}

}  // namespace expertd::gpu
