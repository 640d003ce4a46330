// The kernels, as the host launches them.
#pragma once

#include <cstddef>

namespace expertd::gpu {

struct Kernel {
  const void* function;
  int threads;
  size_t shared_bytes;
};

/// Takes a View, a Command with addresses, and its Geometry.
Kernel InlineKernel();
/// Takes a View and a Service.
Kernel PersistentKernel();
/// Takes a View, a lane as an int, and a Command with references. It runs as one block.
Kernel RingKernel();

}  // namespace expertd::gpu
