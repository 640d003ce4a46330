#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstddef>

namespace expertd {

/// How many connections of one kind to keep: the descriptor limit over `divisor`, but at least 4
/// and at most `most`. This leaves descriptors for the groups.
inline size_t DescriptorShare(size_t divisor, size_t most) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<size_t>(limit.rlim_cur / divisor, 4, most);
}

}  // namespace expertd
