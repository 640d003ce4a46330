#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstddef>

namespace expertd {

/// How many connections of one kind to keep: one for each `divisor` descriptors that the process
/// may have, but at least 4 and at most `most`. So no kind can take those that groups need.
inline size_t DescriptorShare(size_t divisor, size_t most) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<size_t>(limit.rlim_cur / divisor, 4, most);
}

}  // namespace expertd
