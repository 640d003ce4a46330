#include "daemon/transport/verbs/library.h"

#include <cerrno>

#include "daemon/transport/common/shared_library.h"

namespace expertd::verbs {
namespace {

absl::Status FindFunctions(Library& library) {
  SharedLibrary file("libibverbs.so.1", "libibverbs1");
#define EXPERTD_FIND(name) file.Find("ibv_" #name, library.name);
  EXPERTD_VERBS_FUNCTIONS(EXPERTD_FIND)
#undef EXPERTD_FIND
  file.Find("ibv_query_port", library.query_port);
  file.Find("_ibv_query_gid_table", library.query_gid_table);
  return file.status();
}

}  // namespace

absl::StatusOr<const Library*> Library::Load() { return LoadOnce(FindFunctions); }

absl::Status LastError(const std::string& what) {
  const int error = errno != 0 ? errno : EIO;
  const char* hint = error == ENOMEM ? " (is the limit on locked memory, ulimit -l, too low?)" : "";
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", what, hint));
}

}  // namespace expertd::verbs
