#include "kernels/host/backend.h"

#include <algorithm>

#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "kernels/protocol/doorbell.h"

namespace expertd {

absl::StatusOr<std::unique_ptr<Backend>> Backend::Open(BackendKind kind,
                                                       [[maybe_unused]] std::string_view device) {
  if (kind == BackendKind::kCpu) return cpu::OpenBackend();
#if EXPERTD_CUDA
  return gpu::OpenBackend(device);
#else
  return absl::FailedPreconditionError(
      "this build of expertd has no CUDA backend; build it where CMake finds nvcc");
#endif
}

absl::Status InitializeWindow(Backend& backend, std::byte* window, uint64_t first_sequence,
                              const WindowStart& start) {
  const auto control = std::make_unique<Control>();
  control->origin = static_cast<int32_t>(start.origin & INT32_MAX);
  std::ranges::copy(start.node_starts, control->nodes.first);
  for (size_t node = 0; node + 1 < start.node_starts.size(); ++node) {
    int16_t* of = control->nodes.of;
    std::fill(of + start.node_starts[node], of + start.node_starts[node + 1], node);
  }
  for (const int rank : start.masked) control->masked[rank] = 1;
  for (LaneControl& lane : control->lanes) {
    // Every counter starts as if `first_sequence` operations of each kind had run.
    lane.state = {first_sequence, first_sequence, first_sequence, 0};
    for (uint64_t step = first_sequence; step < first_sequence + kDepth; ++step) {
      std::ranges::fill(lane.flags[step % kDepth], FlagAfter(step) - kWhole);
      for (const int rank : start.masked) lane.flags[step % kDepth][rank] = kMaskedFlag;
    }
    std::ranges::fill(lane.weight_flags, first_sequence);
    std::ranges::fill(lane.credits, first_sequence * kWhole);
    lane.doorbell.bell = (first_sequence + 1) | first_sequence << Doorbell::kGenerationBits;
    std::ranges::fill(lane.doorbell.command, TagOf(lane.doorbell.bell));
    lane.doorbell.done = first_sequence * kWhole;
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto stream, backend.CreateStream());
  EXPERTD_RETURN_IF_ERROR(backend.Copy(window, control.get(), sizeof(Control), stream.get()));
  return backend.Synchronize(stream.get());
}

}  // namespace expertd
