// What a backend can tell of the allocation behind an address of its own process.
#pragma once

#include <cstdint>
#include <utility>

namespace expertd {

/// Unique among a process's allocations, including earlier ones at the same address. It is zeros
/// where nothing is allocated.
using AllocationId = std::pair<uint64_t, uint64_t>;

struct Allocation {
  /// How another process can open it.
  enum class Export { kNone, kIpcHandle, kDescriptor };

  AllocationId id{};
  uint64_t begin = 0;
  uint64_t end = 0;
  Export by = Export::kNone;
  /// Whether the allocator may map other memory at these addresses while the tensors stay alive, as
  /// an allocator with a sleep mode does. Graphs captured earlier stay valid across that.
  bool may_be_replaced = false;
};

}  // namespace expertd
