#include "tests/soak/comparison.h"

namespace expertd::test {
namespace {

constexpr int kThreads = 256;

__global__ void soak_compare(const __grid_constant__ Comparison comparison, Findings* findings) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread == 0) atomicAdd(&findings->comparisons, 1);
  for (int index = 0; index < comparison.count; ++index) {
    const Piece& piece = comparison.pieces[index];
    for (uint32_t word = thread; word < piece.words; word += gridDim.x * kThreads) {
      const Word found = piece.live[word];
      const Word wanted = piece.after[word];
      piece.live[word] = piece.before[word];
      if (found.low == wanted.low && found.high == wanted.high) continue;
      if (word >= piece.handle_begin && word < piece.handle_end) continue;
      if (atomicAdd(&findings->differences, 1) != 0) continue;
      findings->number = comparison.number;
      findings->piece = index;
      findings->word = word;
    }
  }
}

}  // namespace

gpu::Kernel CompareKernel() { return {reinterpret_cast<const void*>(soak_compare), kThreads, 0}; }

}  // namespace expertd::test
