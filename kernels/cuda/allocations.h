// The caller's own allocations. Backend documents each function.
#pragma once

#include "base/fd.h"
#include "kernels/cuda/device.h"
#include "kernels/host/allocation.h"

namespace expertd::gpu {

AllocationId Identify(const Device& device, uint64_t address);
Allocation Describe(const Device& device, uint64_t address);
absl::StatusOr<Fd> ExportDescriptor(const Device& device, uint64_t address);

}  // namespace expertd::gpu
