#include "daemon/transport/fabric/library.h"

#include <cstdlib>

#include "daemon/transport/common/shared_library.h"

namespace expertd::fabric {
namespace {

/// libfabric reads these settings only from the environment. Values that are already set win.
constexpr std::pair<const char*, const char*> kDefaults[] = {
    // Otherwise the libraries of two providers take over the process's signals as they load.
    {"IPATH_NO_BACKTRACE", "1"},
    {"HFI_NO_BACKTRACE", "1"},
    // The proxy's only messages are empty ones, so large message buffers are wasted.
    {"FI_OFI_RXM_BUFFER_SIZE", "1024"},
    {"FI_OFI_RXM_MSG_RX_SIZE", "128"},
    {"FI_OFI_RXM_COMP_PER_PROGRESS", "64"},
    // Microseconds for which a new connection may wait.
    {"FI_OFI_RXM_CM_PROGRESS_INTERVAL", "1000"},
    // The registration cache would hook the allocator. Memory is registered only once, and CXI
    // needs no cache either, as it is given descriptors and the receives are empty.
    {"FI_MR_CACHE_MONITOR", "disabled"},
};

/// Before main(), because no other thread may read the environment while it changes.
[[gnu::constructor]] void SetDefaults() {
  for (const auto& [name, value] : kDefaults) setenv(name, value, 0);
}

absl::Status FindFunctions(Library& library) {
  SharedLibrary file("libfabric.so.1", "libfabric1");
  file.Find("fi_version", library.version);
  file.Find("fi_getinfo", library.getinfo);
  file.Find("fi_dupinfo", library.dupinfo);
  file.Find("fi_freeinfo", library.freeinfo);
  file.Find("fi_fabric", library.fabric);
  file.Find("fi_strerror", library.strerror);
  return file.status();
}

}  // namespace

absl::StatusOr<const Library*> Library::Load() { return LoadOnce(FindFunctions); }

absl::Status Library::Check(int64_t result, const char* what) const {
  if (result >= 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("libfabric cannot ", what, ": ", strerror(static_cast<int>(-result))));
}

}  // namespace expertd::fabric
