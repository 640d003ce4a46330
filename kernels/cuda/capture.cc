#include "kernels/cuda/capture.h"

namespace expertd::gpu {
namespace {

/// The node that the stream's next one will follow, if it is being captured and there is only one.
std::optional<GraphNode> SoleDependency(const Driver& driver, Stream stream) {
  // The default stream cannot be captured, and querying it could invalidate other captures.
  if (stream == nullptr) return std::nullopt;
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
  return GraphNode{stream, capture, nodes[0]};
}

/// Tells by the size of the grid, since a kernel has several kinds of handle.
bool IsOtherKernel(const Driver& driver, CUgraphNode node, const Kernel& of_one_block) {
  CUgraphNodeType type{};
  CUDA_KERNEL_NODE_PARAMS kernel{};
  return driver.cuGraphNodeGetType(node, &type) == CUDA_SUCCESS &&
         type == CU_GRAPH_NODE_TYPE_KERNEL &&
         driver.cuGraphKernelNodeGetParams(node, &kernel) == CUDA_SUCCESS &&
         (kernel.gridDimX != 1 || static_cast<int>(kernel.blockDimX) != of_one_block.threads);
}

}  // namespace

std::optional<GraphNode> LastCaptured(const Device& device, Stream stream) {
  if (stream == nullptr) return std::nullopt;
  const Device::Scope scope(device);
  const std::optional<GraphNode> last = SoleDependency(device.driver(), stream);
  size_t followers = 0;
  if (!last ||
      device.driver().cuGraphNodeGetDependentNodes(static_cast<CUgraphNode>(last->node), nullptr,
                                                   nullptr, &followers) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return followers == 0 ? last : std::nullopt;
}

// If such kernels followed one another in this way, they would all start at once, and take the SMs
// of the kernel that the first one waits for.
absl::Status LaunchAhead(const Device& device, const Kernel& kernel, Stream stream,
                         std::initializer_list<const void*> arguments) {
  const Driver& driver = device.driver();
  auto* const native = static_cast<CUstream>(stream);
  const std::optional<GraphNode> previous = SoleDependency(driver, stream);
  auto* node = previous ? static_cast<CUgraphNode>(previous->node) : nullptr;
  if (node == nullptr || !IsOtherKernel(driver, node, kernel)) {
    return Device::Launch(kernel, 1, native, true, arguments);
  }
  const auto follow = [&](CUgraphEdgeData edge) {
    return device.Check(driver.cuStreamUpdateCaptureDependencies(
                            native, &node, &edge, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES),
                        "add an edge to a graph");
  };
  EXPERTD_RETURN_IF_ERROR(follow({.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
                                  .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC}));
  absl::Status status = Device::Launch(kernel, 1, native, false, arguments);
  // The caller's next kernel must not get that edge.
  if (!status.ok()) follow({}).IgnoreError();
  return status;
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
