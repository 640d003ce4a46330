#include "cli/bench/gpu.h"

#if EXPERTD_CUDA

#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"

namespace expertd::cli {
namespace {

absl::Status Check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("cannot ", doing, ": ", cudaGetErrorString(error)));
}

absl::StatusOr<std::shared_ptr<CUevent_st>> CreateEvent() {
  cudaEvent_t event = nullptr;
  EXPERTD_RETURN_IF_ERROR(Check(cudaEventCreate(&event), "create an event"));
  return std::shared_ptr<CUevent_st>(event, cudaEventDestroy);
}

}  // namespace

absl::StatusOr<GpuUse> SelectGpu(int rank, int ranks) {
  int gpus = 0;
  EXPERTD_RETURN_IF_ERROR(Check(cudaGetDeviceCount(&gpus), "find a GPU for --backend cuda"));
  const int gpu = rank % gpus;
  EXPERTD_RETURN_IF_ERROR(Check(cudaSetDevice(gpu), "use the GPU"));
  int mps = 0;
  EXPERTD_RETURN_IF_ERROR(
      Check(cudaDeviceGetAttribute(&mps, cudaDevAttrMpsEnabled, gpu), "ask the GPU about MPS"));
  return GpuUse{.gpus = std::min(gpus, ranks), .mps = mps != 0};
}

absl::StatusOr<Work> CaptureGraph(Stream stream, const Work& work) {
  auto* cuda_stream = static_cast<cudaStream_t>(stream);
  EXPERTD_RETURN_IF_ERROR(Check(
      cudaStreamBeginCapture(cuda_stream, cudaStreamCaptureModeThreadLocal), "begin a graph"));
  const absl::Status queued = work();
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(cuda_stream, &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph_owner(graph,
                                                                             cudaGraphDestroy);
  EXPERTD_RETURN_IF_ERROR(queued);
  EXPERTD_RETURN_IF_ERROR(Check(ended, "capture a graph"));

  cudaGraphExec_t executable = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Check(cudaGraphInstantiate(&executable, graph, 0), "instantiate a graph"));
  const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
  return [=] { return Check(cudaGraphLaunch(owner.get(), cuda_stream), "replay a graph"); };
}

absl::StatusOr<Stopwatch> GpuStopwatch(Stream stream, Work work) {
  auto* cuda_stream = static_cast<cudaStream_t>(stream);
  EXPERTD_ASSIGN_OR_RETURN(const auto start, CreateEvent());
  EXPERTD_ASSIGN_OR_RETURN(const auto end, CreateEvent());
  return [=, work = std::move(work)]() -> absl::StatusOr<double> {
    for (cudaEvent_t event : {start.get(), end.get()}) {
      EXPERTD_RETURN_IF_ERROR(work());
      EXPERTD_RETURN_IF_ERROR(Check(cudaEventRecord(event, cuda_stream), "record an event"));
    }
    // Each operation ends by the group's timeout, which bounds this wait.
    EXPERTD_RETURN_IF_ERROR(Check(cudaEventSynchronize(end.get()), "wait for the GPU"));
    float milliseconds = 0;
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "read the events"));
    return milliseconds * 1000.0;
  };
}

}  // namespace expertd::cli

#else

namespace expertd::cli {
namespace {

absl::Status NoCuda() {
  return absl::FailedPreconditionError(
      "this expertctl was built without CUDA; install the toolkit and build again, or use "
      "--backend cpu");
}

}  // namespace

absl::StatusOr<GpuUse> SelectGpu(int, int) { return NoCuda(); }
absl::StatusOr<Work> CaptureGraph(Stream, const Work&) { return NoCuda(); }
absl::StatusOr<Stopwatch> GpuStopwatch(Stream, Work) { return NoCuda(); }

}  // namespace expertd::cli

#endif
