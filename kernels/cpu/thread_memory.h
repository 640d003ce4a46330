#pragma once

#include <memory>

#include "kernels/cpu/team.h"
#include "kernels/protocol/doorbell.h"

namespace expertd::cpu {

/// A thread's stand-in for a block's shared memory. It is too large for some threads' stacks.
template <class Block>
struct ThreadMemory {
  Scratch scratch;
  Block block;
  ServeState serve;

  static ThreadMemory& Own() {
    static thread_local const auto memory = std::make_unique<ThreadMemory>();
    return *memory;
  }
};

}  // namespace expertd::cpu
