// The kernels, as the host launches them.
#pragma once

#include <cstddef>
#include <vector>

namespace expertd {
struct Command;
struct Geometry;
struct View;
}  // namespace expertd

namespace expertd::gpu {

struct Kernel {
  const void* function;
  int threads;
  size_t shared_bytes;
  /// Whether the SM's memory that the kernel does not use as shared memory should be L1 cache.
  bool wants_cache = false;
};

/// Takes a View, a Command with addresses, and its Geometry.
Kernel InlineKernel();
/// As InlineKernel(), for a low-latency command. LowLatencyKernels() lists all its variants.
Kernel LowLatencyKernel(const View& view, const Command& command, const Geometry& geometry);
std::vector<Kernel> LowLatencyKernels();
/// These take the arguments of InlineKernel(), and then RowSignals. The gate runs as one block.
Kernel SignalledSendKernel();
Kernel SignalGateKernel();
/// These take a View and a Service. The second is for the low-latency protocol, in a group of so
/// many ranks.
Kernel PersistentKernel();
Kernel LowLatencyPersistentKernel(int ranks);
/// The counterparts of those for a group that spans nodes, over the proxy's rings.
Kernel RelayInlineKernel();
Kernel LowLatencyRingKernel(const View& view, const Command& command, const Geometry& geometry);
std::vector<Kernel> LowLatencyRingKernels();
Kernel RelayPersistentKernel();
Kernel LowLatencyRingPersistentKernel(int ranks);
/// Takes a View and a Ringing. It runs as one block.
Kernel RingKernel();
/// Takes a StagePlan.
Kernel StageKernel();
/// Takes a TallyJob and its ExpertMap. It runs as one block for each rank, but checks ids with no
/// more blocks than there are ids.
Kernel TallyKernel();

}  // namespace expertd::gpu
