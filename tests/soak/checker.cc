#include "tests/soak/checker.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "absl/time/clock.h"

#if EXPERTD_CUDA
#include "kernels/cuda/device.h"
#endif

namespace expertd::test {
namespace {

/// An operation on the CPU takes about this many times as long, and so do the delays.
constexpr int kCpuSlowness = 16;

void CompareOnCpu(const Comparison& comparison, Findings& findings) {
  ++findings.comparisons;
  for (int index = 0; index < comparison.count; ++index) {
    const Piece& piece = comparison.pieces[index];
    const auto same = [&](uint32_t begin, uint32_t end) {
      return std::memcmp(piece.live + begin, piece.after + begin, (end - begin) * sizeof(Word)) ==
             0;
    };
    const auto compare = [&](uint32_t begin, uint32_t end) {
      if (same(begin, end)) return;
      for (uint32_t word = begin; word < end; ++word) {
        if (same(word, word + 1) || findings.differences++ != 0) continue;
        findings.number = comparison.number;
        findings.piece = index;
        findings.word = word;
      }
    };
    compare(0, piece.handle_begin);
    compare(piece.handle_end, piece.words);
    std::memcpy(piece.live, piece.before, piece.words * sizeof(Word));
  }
}

#if EXPERTD_CUDA
/// Two words of the largest piece for each thread, but not so many blocks that they keep other
/// ranks' operations off their SMs.
int BlocksFor(const Comparison& comparison) {
  uint32_t words = 0;
  for (const Piece& piece : std::span(comparison.pieces, comparison.count)) {
    words = std::max(words, piece.words);
  }
  return std::clamp(static_cast<int>(words) / (2 * CompareKernel().threads), 1, 32);
}
#endif

}  // namespace

absl::StatusOr<Checker> Checker::Create(Rank& rank, uint64_t seed) {
#if EXPERTD_CUDA
  if (rank.mode().cuda()) {
    EXPERTD_RETURN_IF_ERROR(gpu::Device::Load(CompareKernel()));
    EXPERTD_RETURN_IF_ERROR(gpu::Device::Load(DelayKernel()));
  }
#endif
  const State start = {.delays = {seed, ~seed}};
  EXPERTD_ASSIGN_OR_RETURN(Mapping memory, rank.device().Allocate(sizeof start));
  EXPERTD_RETURN_IF_ERROR(rank.Copy(memory.get(), &start, sizeof start));
  return Checker(rank, std::move(memory));
}

absl::Status Checker::Delay(int lane) {
  uint64_t* const delays = state()->delays.data() + lane;
#if EXPERTD_CUDA
  if (rank_->mode().cuda()) {
    const auto stream = static_cast<cudaStream_t>(rank_->stream(lane));
    return gpu::Device::Launch(DelayKernel(), 1, stream, false, {&delays});
  }
#endif
  absl::SleepFor(kCpuSlowness * absl::Nanoseconds(DrawDelayNs(*delays)));
  return absl::OkStatus();
}

absl::Status Checker::Compare(const Comparison& comparison, [[maybe_unused]] int lane) {
  Findings* const findings = &state()->findings;
#if EXPERTD_CUDA
  if (rank_->mode().cuda()) {
    const auto stream = static_cast<cudaStream_t>(rank_->stream(lane));
    return gpu::Device::Launch(CompareKernel(), BlocksFor(comparison), stream, false,
                               {&comparison, &findings});
  }
#endif
  CompareOnCpu(comparison, *findings);
  return absl::OkStatus();
}

absl::StatusOr<Findings> Checker::TakeFindings() {
  Findings found{};
  const Findings none{};
  EXPERTD_RETURN_IF_ERROR(rank_->Copy(&found, &state()->findings, sizeof found));
  EXPERTD_RETURN_IF_ERROR(rank_->Copy(&state()->findings, &none, sizeof none));
  return found;
}

}  // namespace expertd::test
