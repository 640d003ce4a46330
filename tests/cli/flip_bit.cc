// Preloaded into expertctl, to give it a wrong result to find. On rank 1, one bit of the output of
// $FLIP_OPERATION is flipped, in every call after the first $FLIP_AFTER.
#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "expertd/expertd.h"

namespace {

template <class Args>
expertd_code CallAndFlip(const char* name, expertd_group* group, const Args* args) {
  using Operation = expertd_code (*)(expertd_group*, const Args*);
  const expertd_code code = reinterpret_cast<Operation>(dlsym(RTLD_NEXT, name))(group, args);
  expertd_group_info info = {.size = sizeof info};
  expertd_get_info(group, &info);
  static int calls = 0;
  if (info.rank == 1 && std::string_view(name).ends_with(std::getenv("FLIP_OPERATION")) &&
      ++calls > std::atoi(std::getenv("FLIP_AFTER"))) {
    static_cast<unsigned char*>(args->out)[2] ^= 1;
  }
  return code;
}

}  // namespace

expertd_code expertd_dispatch(expertd_group* group, const expertd_dispatch_args* args) {
  return CallAndFlip("expertd_dispatch", group, args);
}

expertd_code expertd_combine(expertd_group* group, const expertd_combine_args* args) {
  return CallAndFlip("expertd_combine", group, args);
}
