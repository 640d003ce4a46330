// It uses all of the port, so scripts/check-nccl compiles it against each release of NCCL.
#include "kernels/cuda/gin_port.cuh"
#include "tests/gin/step.h"

namespace expertd::test {
namespace {

constexpr int kThreads = 128;

struct Waiter {
  __device__ static int block() { return blockIdx.x; }
  __device__ static uint64_t Now() {
    uint64_t now = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }
  __device__ static void Pause(uint64_t) {}
};

__global__ void RunStep(const __grid_constant__ View view, const __grid_constant__ GinPort port,
                        Step step, StepResult* result) {
  const int peer = blockIdx.x;
  if ((step.peers >> peer & 1) == 0) return;
  const int lane = step.lane;
  const int source = step.kind == Step::Kind::kReceive ? peer : view.rank;
  const int signal = SignalIndex(lane, Signal::kNodeBatch, source);
  const uint64_t range = RangeOf(lane, source);
  uint64_t* words = At<uint64_t>(view.window(view.rank), range);
  const uint64_t word_count = step.pieces * kPieceBytes / sizeof(uint64_t);
  Waiter team;
  Revocation given_up;
  if (step.kind == Step::Kind::kPut) {
    for (uint64_t i = threadIdx.x; i < word_count; i += kThreads) {
      words[i] = WordOf(step.round, lane, source, i);
    }
    __syncthreads();
    for (int piece = threadIdx.x; piece < step.pieces && !given_up; piece += kThreads) {
      const uint64_t at = range + piece * kPieceBytes;
      given_up = port.Put(team, view, {lane, peer, at, at, kPieceBytes});
    }
  } else if (step.kind == Step::Kind::kReceive) {
    if (threadIdx.x == 0) {
      given_up = Await(team, view, lane, peer,
                       [&] { return port.ReadSignal(view, lane, peer, signal) >= step.round; });
    }
    __syncthreads();
    for (uint64_t i = threadIdx.x; i < word_count; i += kThreads) {
      if (words[i] != WordOf(step.round, lane, source, i)) AddRelaxed(result->wrong_words, 1);
    }
  } else if (threadIdx.x == 0) {
    given_up = step.kind == Step::Kind::kQuiet
                   ? port.Quiet(team, view, lane)
                   : port.Raise(team, view, {lane, peer, signal, step.round, 1});
  }
  if (given_up) StoreRelaxed(result->revocation, given_up.word);
}

}  // namespace

gpu::Kernel StepKernel() { return {reinterpret_cast<const void*>(RunStep), kThreads, 0}; }

}  // namespace expertd::test
