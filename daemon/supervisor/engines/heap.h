#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "base/status.h"

namespace expertd {

/// Hands out offsets in a window's heap, by best fit. Its records are in the supervisor's own
/// memory, where no worker can damage them. It is not thread-safe.
class Heap {
 public:
  /// Sizes by offset.
  using Ranges = std::map<uint64_t, uint64_t>;

  /// `buffers` are the allocations of an earlier heap of the same size, which this one takes over.
  explicit Heap(uint64_t bytes, Ranges buffers = {});

  /// Sizes are rounded up to a multiple of kHeapAlignment, and to no less than that.
  absl::StatusOr<uint64_t> Allocate(uint64_t bytes);
  absl::Status Free(uint64_t offset);

  uint64_t used_bytes() const { return used_bytes_; }
  const Ranges& buffers() const { return buffers_; }

 private:
  void AddGap(uint64_t offset, uint64_t bytes);
  void RemoveGap(Ranges::iterator gap);

  uint64_t bytes_;
  uint64_t used_bytes_ = 0;
  Ranges buffers_;
  /// Free ranges, of which no two touch.
  Ranges gaps_;
  /// The gaps again, as (size, offset).
  std::set<std::pair<uint64_t, uint64_t>> gaps_by_size_;
};

}  // namespace expertd
