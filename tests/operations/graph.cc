#include "tests/operations/graph.h"

#include <memory>

#if EXPERTD_CUDA
#include <cuda_runtime_api.h>
#endif

namespace expertd::test {
namespace {

#if EXPERTD_CUDA
absl::Status FromCuda(cudaError_t error) {
  return error == cudaSuccess ? absl::OkStatus() : absl::InternalError(cudaGetErrorString(error));
}

absl::StatusOr<Calls> Capture(cudaStream_t stream, const Calls& calls) {
  // The global mode makes any call that a capture cannot hold an error.
  EXPERTD_RETURN_IF_ERROR(FromCuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)));
  absl::Status status = calls();
  cudaGraph_t graph = nullptr;
  status.Update(FromCuda(cudaStreamEndCapture(stream, &graph)));
  EXPERTD_RETURN_IF_ERROR(status);
  const std::shared_ptr<CUgraph_st> graph_owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  EXPERTD_RETURN_IF_ERROR(FromCuda(cudaGraphInstantiate(&executable, graph, 0)));
  return [stream, owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
    return FromCuda(cudaGraphLaunch(owner.get(), stream));
  };
}
#endif

}  // namespace

absl::StatusOr<Calls> Record([[maybe_unused]] Rank& rank, [[maybe_unused]] int lane,
                             const Calls& calls) {
#if EXPERTD_CUDA
  if (rank.mode().cuda() && rank.mode().doorbell()) {
    return Capture(static_cast<cudaStream_t>(rank.stream(lane)), calls);
  }
#endif
  return calls;
}

}  // namespace expertd::test
