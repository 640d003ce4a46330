#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "kernels/host/backend.h"

namespace expertd {

absl::StatusOr<std::unique_ptr<Backend>> Backend::Open(BackendKind kind,
                                                       [[maybe_unused]] std::string_view device) {
  if (kind == BackendKind::kCpu) return cpu::OpenBackend();
#if EXPERTD_CUDA
  return gpu::OpenBackend(device);
#else
  return absl::FailedPreconditionError(
      "this build of expertd has no CUDA backend; build it where CMake finds nvcc");
#endif
}

}  // namespace expertd
