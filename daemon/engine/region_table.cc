#include "daemon/engine/region_table.h"

#include <utility>

#include "absl/strings/str_format.h"

namespace expertd {

void RegionTable::SetOwn(const View& view) {
  regions_[kHeapRegion] = {reinterpret_cast<uint64_t>(view.heap()), view.layout.heap_bytes};
  regions_[kCountsRegion] = {reinterpret_cast<uint64_t>(view.board->counts), sizeof(Board::counts)};
}

absl::StatusOr<uint32_t> RegionTable::NextRegistered(uint32_t wanted) {
  constexpr uint32_t kRoom = kFirstSharedRegion - kFirstRegistered;
  if (wanted != 0) next_ = wanted;
  for (uint32_t tries = 0; tries < kRoom; ++tries) {
    const uint32_t region = next_;
    next_ = region + 1 < kFirstSharedRegion ? region + 1 : kFirstRegistered;
    if (!taken_[region]) return region;
  }
  return absl::ResourceExhaustedError(
      absl::StrFormat("the rank has %d registered buffers, which is the limit", kRoom));
}

absl::Status RegionTable::CheckFreeToShare(uint32_t region) const {
  if (region < kFirstSharedRegion || region >= kEndOfSharedRegions) {
    return absl::InvalidArgumentError(absl::StrFormat("`region` is %d, but must be from %d to %d",
                                                      region, kFirstSharedRegion,
                                                      kEndOfSharedRegions - 1));
  }
  if (!taken_[region]) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat("region %d has not been closed", region));
}

void RegionTable::Add(uint32_t region, Mapping mapping, uint64_t bytes) {
  regions_[region] = {reinterpret_cast<uint64_t>(mapping.get()), bytes};
  mappings_[region] = std::move(mapping);
  taken_[region] = true;
}

bool RegionTable::Retire(uint32_t region) {
  if (region >= kMaxRegions || mappings_[region] == nullptr) return false;
  regions_[region] = {};
  retired_.push_back({region, std::exchange(mappings_[region], nullptr)});
  return true;
}

std::vector<RegionTable::Retired> RegionTable::TakeRetired() {
  for (const Retired& retired : retired_) taken_[retired.region] = false;
  return std::exchange(retired_, {});
}

absl::StatusOr<std::byte*> RegionTable::Locate(uint32_t region, uint64_t offset,
                                               uint64_t bytes) const {
  if (region >= kMaxRegions || regions_[region].address == 0) {
    return absl::InvalidArgumentError(absl::StrFormat("region %d does not exist", region));
  }
  const Region& found = regions_[region];
  if (offset > found.bytes || bytes > found.bytes - offset) {
    return absl::OutOfRangeError(
        absl::StrFormat("%d bytes at offset %d do not fit region %d, which has %d", bytes, offset,
                        region, found.bytes));
  }
  return reinterpret_cast<std::byte*>(found.address + offset);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace expertd
