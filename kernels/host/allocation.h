// What a backend can tell of the allocation behind an address of its own process.
#pragma once

#include <cstdint>
#include <utility>

namespace expertd {

/// Tells an allocation from all others of the process, those that have had its address before it
/// included. It is zeros where nothing is allocated.
using AllocationId = std::pair<uint64_t, uint64_t>;

struct Allocation {
  /// How another process can open it.
  enum class Export { kNone, kIpcHandle, kDescriptor };

  AllocationId id{};
  uint64_t begin = 0;
  uint64_t end = 0;
  Export by = Export::kNone;
  /// Whether its owner may put other memory at its addresses while what it holds is alive, as an
  /// allocator with a sleep mode does. A graph that was captured before then stays valid.
  bool may_be_replaced = false;
};

}  // namespace expertd
