// NCCL, loaded at run time, so that the daemon starts where there is none.
#pragma once

#include <nccl.h>
#include <nccl_device.h>

#include <string>

#include "base/status.h"

#define EXPERTD_NCCL_FUNCTIONS(F) \
  F(ncclCommAbort)                \
  F(ncclCommGetAsyncError)        \
  F(ncclCommInitRankScalable)     \
  F(ncclCommWindowDeregister)     \
  F(ncclCommWindowRegister)       \
  F(ncclDevCommCreate)            \
  F(ncclDevCommDestroy)           \
  F(ncclGetErrorString)           \
  F(ncclGetLastError)             \
  F(ncclGetUniqueId)

namespace expertd::gin {

/// As in "2.28.9".
std::string VersionText(int code);

/// Whether kernels that were compiled with the headers of one release may run on a library of
/// another. They hold the layout of NCCL's queues. From 2.30.5 on, NCCL lays those out for the
/// release that the caller names, and refuses to start GIN if it cannot.
constexpr bool IsCompatible(int built, int library) {
  return library == built || (built >= NCCL_VERSION(2, 30, 5) && library > built);
}

struct Library {
#define EXPERTD_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT
  EXPERTD_NCCL_FUNCTIONS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE

  /// The library's own, as from ncclGetVersion.
  int version = 0;

  /// `path` is as for dlopen. The library stays loaded. One that is not compatible is refused.
  static absl::StatusOr<Library> Load(const std::string& path);

  /// `what` completes "NCCL cannot ...".
  absl::Status Check(ncclResult_t result, const char* what) const;
  absl::StatusOr<ncclUniqueId> NewId() const;
};

}  // namespace expertd::gin
