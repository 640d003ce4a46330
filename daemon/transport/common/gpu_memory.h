// The rules for GPUDirect RDMA that all transports share.
#pragma once

#include "kernels/host/backend.h"

namespace expertd {

/// When the GPUs that read a window see the writes that a NIC made before a signal.
enum class Visibility { kAtOnce, kAfterFlush, kNever };

/// The node's other GPUs pull rows straight from a relay's window. So with several local ranks, a
/// NIC's writes must be ordered for all devices, not only for the window's owner.
inline Visibility VisibilityOf(const NicAccess& access, const View& view) {
  using enum NicAccess::Ordering;
  if (access.ordering >= (view.locals() > 1 ? kAllDevices : kOwner)) return Visibility::kAtOnce;
  return access.can_flush ? Visibility::kAfterFlush : Visibility::kNever;
}

/// VisibilityOf() for a transport that kernels drive, which has no proxy thread to flush or to
/// bounce. Returns a warning, which may be empty, or refuses the GPU.
inline absl::StatusOr<std::string> VisibilityWithoutHost(const NicAccess& access,
                                                         const View& view) {
  if (VisibilityOf(access, view) == Visibility::kAtOnce) return "";
  if (access.ordering == NicAccess::Ordering::kNobody) {
    return absl::FailedPreconditionError(
        "the GPU sees a NIC's writes in order only after a flush by the host; use the transport "
        "verbs or fabric");
  }
  return "the GPU orders a NIC's writes only for itself, and this transport cannot flush them for "
         "the node's other GPUs, as verbs and fabric do";
}

/// A dma-buf that starts where the window does, and reaches at least to `end`.
inline absl::StatusOr<Fd> ExportWindow(Backend& backend, std::byte* window, uint64_t end) {
  if (!backend.nic_access().dma_buf) return absl::UnimplementedError("the GPU's driver has none");
  return backend.ExportDmaBuf(window, AlignUp(end, kWindowAlignment));
}

}  // namespace expertd
