#include "daemon/transport/gin/library.h"

#include <cstdlib>
#include <mutex>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "daemon/transport/common/shared_library.h"

namespace expertd::gin {
namespace {

/// NCCL takes these settings only from the environment, and reads them once.
void Configure() {
  // NCCL carries nothing within a node, so it is told that each engine is a host. It then maps no
  // peer's memory, and admits several ranks on one GPU.
  std::random_device random;
  setenv("NCCL_HOSTID", absl::StrCat("expertd-", random(), "-", random()).c_str(), 1);
  setenv("NCCL_MNNVL_ENABLE", "0", 1);
  // With its last communicator NCCL unloads a plugin and forgets its name, so that the one made at
  // a reset would have no GIN.
  for (const char* kind : {"NET", "GIN", "RMA"}) {
    setenv(absl::StrCat("NCCL_", kind, "_PLUGIN_REF_COUNT").c_str(), "1", 1);
  }
  // Its health service would open a port of its own.
  setenv("NCCL_RAS_ENABLE", "0", 0);
}

}  // namespace

std::string VersionText(int code) {
  const int major = code < 10000 ? 1000 : 10000;
  return absl::StrCat(code / major, ".", code % major / 100, ".", code % 100);
}

absl::StatusOr<Library> Library::Load(const std::string& path) {
  const std::string built = VersionText(NCCL_VERSION_CODE);
  SharedLibrary file(path, "NCCL " + built, "; give its path with --gin-library");
  decltype(&::ncclGetVersion) get_version = nullptr;
  file.Find("ncclGetVersion", get_version);
  EXPERTD_RETURN_IF_ERROR(file.status());
  Library library;
  if (get_version(&library.version) != ncclSuccess ||
      !IsCompatible(NCCL_VERSION_CODE, library.version)) {
    // Or its kernels would take GPU memory for nothing.
    file.Unload();
    const bool takes_later = IsCompatible(NCCL_VERSION_CODE, NCCL_VERSION_CODE + 1);
    return absl::FailedPreconditionError(absl::StrCat(
        path, " is NCCL ", VersionText(library.version), ", but expertd was built with ", built,
        "; give that release", takes_later ? " or a later one" : "",
        " with --gin-library, or build expertd with this one"));
  }
#define EXPERTD_FIND(name) file.Find(#name, library.name);
  EXPERTD_NCCL_FUNCTIONS(EXPERTD_FIND)
#undef EXPERTD_FIND
  EXPERTD_RETURN_IF_ERROR(file.status());
  static std::once_flag configured;
  std::call_once(configured, Configure);
  return library;
}

absl::Status Library::Check(ncclResult_t result, const char* what) const {
  if (result == ncclSuccess) return absl::OkStatus();
  const absl::string_view warning = absl::StripAsciiWhitespace(ncclGetLastError(nullptr));
  return absl::FailedPreconditionError(absl::StrCat("NCCL cannot ", what, ": ",
                                                    ncclGetErrorString(result),
                                                    warning.empty() ? "" : ": ", warning));
}

absl::StatusOr<ncclUniqueId> Library::NewId() const {
  ncclUniqueId id{};
  EXPERTD_RETURN_IF_ERROR(Check(ncclGetUniqueId(&id), "listen for its peers"));
  return id;
}

}  // namespace expertd::gin
