#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/host/backend.h"

namespace expertd {

/// The memory that a rank's commands may name: its heap, the buffers that it has registered, and
/// the allocations that its library shares.
///
/// The table never closes a mapping, since closing waits for the device. A mapping that goes out of
/// use is *retired*, and keeps its region number until TakeRetired().
class RegionTable {
 public:
  /// Enters the regions that every rank has: its heap and Board::counts.
  void SetOwn(const View& view);

  /// Picks a number for a registered buffer, round robin, so that a stale reference is more likely
  /// to be refused than to reach another buffer. The search starts at `wanted` unless that is 0.
  absl::StatusOr<uint32_t> NextRegistered(uint32_t wanted);
  absl::Status CheckFreeToShare(uint32_t region) const;
  /// The number `region` must be free.
  void Add(uint32_t region, Mapping mapping, uint64_t bytes);

  /// Returns false if the region is not in use.
  bool Retire(uint32_t region);
  /// For a mapping that has not become a region.
  void Retire(Mapping mapping) { retired_.push_back({0, std::move(mapping)}); }
  bool has_retired() const { return !retired_.empty(); }

  struct Retired {
    uint32_t region;
    Mapping mapping;
  };
  std::vector<Retired> TakeRetired();

  /// The address of `bytes` at `offset` of a region, if they lie within it.
  absl::StatusOr<std::byte*> Locate(uint32_t region, uint64_t offset, uint64_t bytes) const;

  /// Indexed by region; an unused entry has the address 0.
  std::span<const Region> regions() const { return regions_; }

 private:
  static constexpr uint32_t kFirstRegistered = kHeapRegion + 1;

  std::vector<Region> regions_ = std::vector<Region>(kMaxRegions);
  std::vector<Mapping> mappings_ = std::vector<Mapping>(kMaxRegions);
  /// Whether a number is in use or retired.
  std::array<bool, kMaxRegions> taken_{};
  std::vector<Retired> retired_;
  uint32_t next_ = kFirstRegistered;
};

}  // namespace expertd
