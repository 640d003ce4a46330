// The same calls again and again on new routing: from a CUDA graph where there can be one.
#include "tests/operations/suite.h"

#if EXPERTD_CUDA
#include <cuda_runtime_api.h>
#endif

namespace expertd::test {
namespace {

/// Queues calls on lane 0's stream.
using Calls = std::function<absl::Status()>;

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

absl::StatusOr<Calls> Record([[maybe_unused]] Rank& rank, const Calls& calls) {
#if EXPERTD_CUDA
  if (rank.mode().cuda() && rank.mode().doorbell()) {
    return Capture(static_cast<cudaStream_t>(rank.stream()), calls);
  }
#endif
  return calls;
}

/// Five operations, so that replays alternate between the slots even with nothing between them.
void Replay(Rank& rank, int replays) {
  Dispatch decode(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT), {.split = true});
  Combine decode_back(decode, decode.batch(), {});
  Dispatch prefill(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN),
                   {.memory = Memory::kHeap, .spare_rows = 20 * rank.ranks()});
  Combine prefill_back(prefill);
  const std::array<Call*, 4> calls = {&decode, &prefill, &decode_back, &prefill_back};
  const Calls issue = [&] {
    for (Call* call : calls) EXPERTD_RETURN_IF_ERROR(call->Issue());
    return rank.group().Barrier(rank.launch());
  };
  ASSERT_OK_AND_ASSIGN(const Calls replay, Record(rank, issue));

  for (int step = 0; step < replays && !rank.worker().overdue(); ++step) {
    SCOPED_TRACE(absl::StrCat("replay ", step));
    for (Call* call : calls) {
      EXPECT_OK(call->Load(SmallBatch(rank, call->batch().shape.layout, 100 + step)));
    }
    EXPECT_OK(replay());
    ASSERT_OK(rank.Quiet());
    for (Call* call : calls) EXPECT_OK(call->Verify());
    if (step % 3 == 1) {
      EXPECT_OK(Dispatch(rank, SmallBatch(rank, kLayouts[step % 2], step, 7)).Run());
    }
  }
}

TEST_P(Operations, TenReplays) {
  RunGroups(GetParam(), {{.ranks = 2}}, [](Rank& rank) { Replay(rank, 10); });
}

TEST_P(Long, AThousandReplays) {
  RunGroups(GetParam(), {{.ranks = 3}}, [](Rank& rank) { Replay(rank, 1000); });
}

}  // namespace
}  // namespace expertd::test
