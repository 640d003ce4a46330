#pragma once

#include "kernels/abi/geometry.h"

namespace expertd {

/// All that a backend works out before it launches a command. In the low-latency protocol it does
/// not depend on the buffers' addresses, so one also serves the later layers of a model.
struct Prepared {
  int sms;
  Geometry geometry;
  /// On a GPU: the kernel's CUfunction, and its grid.
  void* function;
  int blocks;
  int threads;
  size_t shared_bytes;
};

}  // namespace expertd
