#include "daemon/supervisor/engines/rank_memory.h"

namespace expertd {

void RankMemory::Open(uint64_t heap_bytes, Heap::Ranges buffers, Regions regions) {
  const absl::MutexLock lock(&mutex_);
  heap_ = Heap(heap_bytes, std::move(buffers));
  regions_ = std::move(regions);
  registered_bytes_ = 0;
  for (const auto& [number, region] : regions_) registered_bytes_ += region.memory.bytes();
}

absl::StatusOr<uint64_t> RankMemory::Allocate(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t offset, heap_.Allocate(bytes));
  absl::Status saved = checkpoint_.AddBuffer(offset, heap_.buffers().at(offset));
  if (saved.ok()) return offset;
  heap_.Free(offset).IgnoreError();
  return saved;
}

absl::Status RankMemory::Free(uint64_t offset) {
  const absl::MutexLock lock(&mutex_);
  if (heap_.buffers().contains(offset)) EXPERTD_RETURN_IF_ERROR(checkpoint_.RemoveBuffer(offset));
  return heap_.Free(offset);
}

absl::Status RankMemory::AddRegion(uint32_t number, Region region) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(checkpoint_.AddRegion(number, region.memory));
  Region& entry = regions_[number];
  registered_bytes_ += region.memory.bytes() - entry.memory.bytes();
  entry = std::move(region);
  return absl::OkStatus();
}

absl::Status RankMemory::RemoveRegion(uint32_t number) {
  const absl::MutexLock lock(&mutex_);
  const auto found = regions_.find(number);
  if (found == regions_.end()) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(checkpoint_.RemoveRegion(number));
  registered_bytes_ -= found->second.memory.bytes();
  regions_.erase(found);
  return absl::OkStatus();
}

RankMemory::Regions RankMemory::regions() const {
  const absl::MutexLock lock(&mutex_);
  return regions_;
}

void RankMemory::Describe(v1::RankStatus& status) const {
  const absl::MutexLock lock(&mutex_);
  status.set_heap_used_bytes(heap_.used_bytes());
  status.set_registered_buffers(regions_.size());
  status.set_registered_bytes(registered_bytes_);
}

}  // namespace expertd
