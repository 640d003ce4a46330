#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "kernels/abi/window.h"

namespace expertd::client {

/// Indexed by Buffer.
using BufferSet = std::bitset<kBuffers>;

/// The memory that a worker has explicitly given its engine, at the worker's addresses: the heap,
/// Board::counts and registered buffers. No two regions overlap. Any thread may call any method.
class RegionMap {
 public:
  explicit RegionMap(const View& view);

  /// Whether Add() may take a buffer: it is not empty, and overlaps no region.
  absl::Status CheckNew(const void* buffer, uint64_t bytes) const;
  void Add(const void* buffer, uint64_t bytes, uint32_t region);
  /// Forgets the registered buffer that starts at `buffer`, and returns its region.
  absl::StatusOr<uint32_t> Remove(const void* buffer);

  /// The reference for a buffer, or 0 if it starts in no region. A buffer that overruns its region
  /// is an error, whose message is to follow the buffer's name. Only an error allocates.
  absl::StatusOr<uint64_t> Resolve(uint64_t address, uint64_t bytes) const;

 private:
  struct Entry {
    uint64_t begin;
    uint64_t end;
    uint32_t region;
  };

  /// Takes no lock for an address in the heap, and only a shared one for others.
  std::optional<Entry> Find(uint64_t address) const ABSL_LOCKS_EXCLUDED(mutex_);

  const View view_;
  const Entry heap_;
  const Entry counts_;
  mutable absl::Mutex mutex_;
  /// By `end`, so that the first entry above an address is the only one that can hold it.
  std::map<uint64_t, Entry> registered_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd::client
