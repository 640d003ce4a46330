#pragma once

#include "kernels/host/backend.h"

namespace expertd::cpu {

/// Serves each doorbell on a thread, which sleeps on a futex where a kernel would park.
std::unique_ptr<Server> StartServer(const View& view, std::span<const Region> regions,
                                    const ServeOptions& options);

}  // namespace expertd::cpu
