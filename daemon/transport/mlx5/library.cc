#include "daemon/transport/mlx5/library.h"

#include "daemon/transport/common/shared_library.h"

namespace expertd::mlx5 {
namespace {

absl::Status FindFunctions(Library& library) {
#define EXPERTD_FIND(name) file.Find(#name, library.name);
  SharedLibrary file("libmlx5.so.1", "ibverbs-providers");
  EXPERTD_MLX5_FUNCTIONS(EXPERTD_FIND)
#undef EXPERTD_FIND
  return file.status();
}

}  // namespace

absl::StatusOr<const Library*> Library::Load() { return LoadOnce(FindFunctions); }

}  // namespace expertd::mlx5
