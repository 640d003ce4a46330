#include "kernels/host/backend.h"

#include <algorithm>

#include "kernels/host/prepared.h"
#include "kernels/protocol/doorbell.h"

namespace expertd {

absl::Status Backend::Run(const View& view, const Command& command, int sms, Stream stream) {
  EXPERTD_ASSIGN_OR_RETURN(const Prepared prepared, Prepare(view, command, sms));
  return RunPrepared(view, command, prepared, stream);
}

absl::StatusOr<Prepared> Backend::Prepare(const View& view, const Command& command, int sms) {
  return Prepared{sms, GeometryToRun(view, command, 1)};
}

absl::Status InitializeWindow(Backend& backend, const View& view, uint64_t first_sequence,
                              const WindowStart& start) {
  const WindowLayout& layout = view.layout;
  std::byte* window = view.window(view.rank);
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
    const uint64_t step = first_sequence % kFirstSteps;
    lane.state = {first_sequence, step, first_sequence, Awaits::kAnything};
    lane.has_masked = start.masked.empty() ? 0 : 1;
    for (int parity = 0; parity < kDepth; ++parity) {
      std::ranges::fill(lane.flags[parity], FlagAfter(step - 1));
      for (const int rank : start.masked) {
        lane.flags[parity][rank] = lane.openings[parity][rank] = kMaskedFlag;
      }
    }
    std::ranges::fill(lane.weight_flags, step);
    std::ranges::fill(lane.credits, first_sequence * kWhole);
    for (Doorbell& doorbell : lane.doorbells) {
      doorbell.bell = (first_sequence + 1) | first_sequence << Doorbell::kGenerationBits;
      std::ranges::fill(doorbell.command, TagOf(doorbell.bell));
      doorbell.done = first_sequence * kWhole;
    }
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto stream, backend.CreateStream());
  EXPERTD_RETURN_IF_ERROR(backend.Copy(window, control.get(), sizeof(Control), stream.get()));
  const uint64_t inboxes = layout.inbox_offset(0, 0, 0);
  EXPERTD_RETURN_IF_ERROR(
      backend.Fill(window + inboxes, 0, layout.heap_offset() - inboxes, stream.get()));
  return backend.Synchronize(stream.get());
}

}  // namespace expertd
