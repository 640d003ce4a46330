// Launches the staging kernels. The device is current.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/protocol/window.h"
#include "kernels/staging/plan.h"

namespace expertd::gpu {

absl::Status Stage(const Device& device, const StagePlan& plan, cudaStream_t stream);
absl::Status RingStaged(const Device& device, const View& view, const Command& command,
                        const Staging& staging, cudaStream_t stream);

}  // namespace expertd::gpu
