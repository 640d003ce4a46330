#pragma once

#include "kernels/cuda/memory.h"

namespace expertd::gpu {

/// Keeps each lane's stream stocked with pairs of a stream wait and a persistent kernel.
absl::StatusOr<std::unique_ptr<Server>> StartServer(const DevicePtr& device, const View& view,
                                                    Board& board, std::span<const Region> regions,
                                                    const ServeOptions& options);

}  // namespace expertd::gpu
