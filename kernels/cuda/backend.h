#pragma once

#include "kernels/host/backend.h"

namespace expertd::gpu {

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(std::string_view device);

}  // namespace expertd::gpu
