#include "benchmarks/network/instant_kernels.h"
#include "kernels/cuda/low_latency_inline.cuh"

namespace expertd::bench {
namespace {

/// A put has nothing to move, since what a rank stages is its peer's slot. A signal still pays for
/// the fence at system scope that a real NIC would need before it could read the rows.
struct InstantPort {
  template <class Team>
  EXPERTD_HD static Revocation Put(Team&, const View&, const expertd::Put&) {
    return {};
  }
  template <class Team>
  EXPERTD_HD static Revocation Raise(Team&, const View& view, const expertd::Raise& raise) {
    StoreRelease(view.control(raise.peer).signals[raise.index], raise.value);
    return {};
  }
  template <class Team>
  EXPERTD_HD static Revocation PutAndRaise(Team& team, const View& view, const expertd::Put&,
                                           const expertd::Raise& raise) {
    return Raise(team, view, raise);
  }
  EXPERTD_HD static bool SignalsAreOnGpu() { return true; }
  EXPERTD_HD static uint64_t ReadSignal(const View& view, int, int, int index) {
    return LoadAcquire(view.control(view.rank).signals[index]);
  }
};

using Forms = gpu::FormsAcrossNodes<InstantPort>;

}  // namespace

gpu::Kernel InstantKernel(const View& view, const Command& command, const Geometry& geometry) {
  return Forms::For(view, command, geometry);
}

std::vector<gpu::Kernel> InstantKernels() { return Forms::All(); }

}  // namespace expertd::bench
