// All that the bench needs of the CUDA runtime. In a build without CUDA every call fails.
#pragma once

#include <functional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/host/backend.h"

namespace expertd::cli {

/// Queues work on a stream, or does it.
using Work = std::function<absl::Status()>;
/// Does some work, waits for it, and returns the microseconds that it took.
using Stopwatch = std::function<absl::StatusOr<double>()>;

struct GpuUse {
  /// GPUs that the ranks go round.
  int gpus = 0;
  bool mps = false;
};

/// Makes the rank's GPU this thread's current device.
absl::StatusOr<GpuUse> SelectGpu(int rank, int ranks);

/// Captures what `work` queues on `stream` in a graph. The result replays it.
absl::StatusOr<Work> CaptureGraph(Stream stream, const Work& work);

/// The stopwatch queues `work` twice and times the second with events. The first lines the ranks
/// up on the device, and hides the host's time to queue the second.
absl::StatusOr<Stopwatch> GpuStopwatch(Stream stream, Work work);

}  // namespace expertd::cli
