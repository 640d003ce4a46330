// The inline kernels of the low-latency protocol, for a group on one node.
#include "kernels/cuda/low_latency_inline.cuh"

namespace expertd::gpu {
namespace {

using OnOneNode =
    InlineKernels<LowLatencyTeam, UsualCall<Layout::kExpert, Phase::kSend>,
                  UsualCall<Layout::kExpert, Phase::kReceive>,
                  UsualCall<Layout::kExpert, Phase::kBoth>, UsualCall<Layout::kToken, Phase::kBoth>,
                  UsualCall<Layout::kExpanded, Phase::kBoth>,
                  UsualCall<Layout::kExpert, Phase::kSend, Policy::kMask>,
                  UsualCall<Layout::kExpert, Phase::kReceive, Policy::kMask>,
                  UsualCall<Layout::kExpert, Phase::kBoth, Policy::kMask>, AnyCall>;

}  // namespace

std::vector<Kernel> LowLatencyKernels() { return OnOneNode::All(); }

Kernel LowLatencyKernel(const View& view, const Command& command, const Geometry& geometry) {
  return OnOneNode::For(view, command, geometry);
}

}  // namespace expertd::gpu
