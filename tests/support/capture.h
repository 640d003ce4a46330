#pragma once

#include <functional>
#include <memory>

#include "base/status.h"

#if EXPERTD_CUDA
#include <cuda_runtime_api.h>
#endif

namespace expertd::test {

/// Queues calls on one stream.
using Calls = std::function<absl::Status()>;

/// Makes a CUDA graph of `calls`, which it does not run, and returns what launches that.
inline absl::StatusOr<Calls> Capture([[maybe_unused]] void* stream,
                                     [[maybe_unused]] const Calls& calls) {
#if EXPERTD_CUDA
  const auto check = [](cudaError_t error) {
    return error == cudaSuccess ? absl::OkStatus() : absl::InternalError(cudaGetErrorString(error));
  };
  auto* const native = static_cast<cudaStream_t>(stream);
  // The global mode makes any call that a capture cannot hold an error.
  EXPERTD_RETURN_IF_ERROR(check(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal)));
  absl::Status status = calls();
  cudaGraph_t graph = nullptr;
  status.Update(check(cudaStreamEndCapture(native, &graph)));
  EXPERTD_RETURN_IF_ERROR(status);
  const std::shared_ptr<CUgraph_st> graph_owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  EXPERTD_RETURN_IF_ERROR(check(cudaGraphInstantiate(&executable, graph, 0)));
  return
      [check, native, owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
        return check(cudaGraphLaunch(owner.get(), native));
      };
#else
  return absl::UnimplementedError("this build has no CUDA");
#endif
}

}  // namespace expertd::test
