#pragma once

#include <memory>

#include "python/binding/allocation.h"

namespace expertd::binding {

/// Storage that the small outputs of successive calls share, none of it twice.
///
/// For each block that two streams have used, PyTorch's allocator records an event and polls it.
/// That is a quarter of a tally's time, and a slab pays it once for many. Its memory is freed with
/// the last tensor in it, so it is as safe between streams as a block for each call.
class Slab {
 public:
  struct Piece {
    /// It has reserved one storage. Null if the caller must allocate its own.
    std::shared_ptr<const Allocation> storage;
    int64_t offset = 0;
  };

  /// Memory of the current stream's.
  Piece Take(const Device& device, int64_t bytes);

 private:
  Piece next_;
  void* stream_ = nullptr;
  const void* address_ = nullptr;
};

}  // namespace expertd::binding
