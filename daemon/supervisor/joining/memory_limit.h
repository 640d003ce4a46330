#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace expertd {

struct MemoryLimit {
  uint64_t bytes;
  /// Where the limit comes from, as in "the machine's memory".
  std::string source;
};

/// The most memory that this process and its children could ever hold: the machine's, or the least
/// limit of their control group and those above it. Swap does not count. It reads /proc and /sys
/// below `root`, and finds nothing where those say nothing.
std::optional<MemoryLimit> FindMemoryLimit(const std::string& root = "");

}  // namespace expertd
