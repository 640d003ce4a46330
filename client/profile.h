#pragma once

#if EXPERTD_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace expertd::client {

/// Shows a call by name in a profile, as an NVTX range. Without a profiler it costs two loads.
class ProfileRange {
 public:
#if EXPERTD_CUDA
  explicit ProfileRange(const char* name) { nvtxRangePushA(name); }
  ~ProfileRange() { nvtxRangePop(); }
#else
  explicit ProfileRange(const char* /*name*/) {}
#endif
  ProfileRange(const ProfileRange&) = delete;
};

}  // namespace expertd::client
