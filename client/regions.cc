#include "client/regions.h"

#include "absl/strings/str_format.h"

namespace expertd::client {
namespace {

uint64_t StartOf(const void* buffer) { return reinterpret_cast<uintptr_t>(buffer); }

}  // namespace

RegionMap::RegionMap(const View& view)
    : view_(view),
      heap_{StartOf(view.heap()), StartOf(view.heap()) + view.layout.heap_bytes, kHeapRegion},
      counts_{StartOf(view.board) + offsetof(Board, counts),
              StartOf(view.board) + offsetof(Board, counts) + sizeof(Board::counts),
              kCountsRegion} {}

absl::Status RegionMap::CheckNew(const void* buffer, uint64_t bytes) const {
  const uint64_t begin = StartOf(buffer);
  const uint64_t end = begin + bytes;
  if (end <= begin || bytes > kMaxOffset) {
    return absl::InvalidArgumentError(
        absl::StrFormat("`bytes` is %d; it must be from 1 to %d", bytes, kMaxOffset));
  }
  const uint64_t windows = StartOf(view_.window(view_.first_local()));
  if (begin < windows + view_.locals() * view_.window_bytes && windows < end) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "`buffer` at %#x overlaps the group's windows; memory from expertd_alloc() needs no "
        "registering",
        begin));
  }
  absl::ReaderMutexLock lock(&mutex_);
  const auto next = registered_.upper_bound(begin);
  if (next == registered_.end() || end <= next->second.begin) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat(
      "`buffer` at %#x overlaps the %d bytes that are registered at %#x; unregister those first",
      begin, next->second.end - next->second.begin, next->second.begin));
}

void RegionMap::Add(const void* buffer, uint64_t bytes, uint32_t region) {
  const Entry entry{StartOf(buffer), StartOf(buffer) + bytes, region};
  absl::MutexLock lock(&mutex_);
  registered_.emplace(entry.end, entry);
}

absl::StatusOr<uint32_t> RegionMap::Remove(const void* buffer) {
  absl::MutexLock lock(&mutex_);
  const auto found = registered_.upper_bound(StartOf(buffer));
  if (found == registered_.end() || found->second.begin != StartOf(buffer)) {
    return absl::NotFoundError(absl::StrFormat(
        "`buffer` at %#x is not the start of a registered buffer", StartOf(buffer)));
  }
  return registered_.extract(found).mapped().region;
}

absl::StatusOr<uint64_t> RegionMap::Resolve(uint64_t address, uint64_t bytes) const {
  const std::optional<Entry> entry = Find(address);
  if (!entry) return 0;
  if (bytes <= entry->end - address) return MakeReference(entry->region, address - entry->begin);
  return absl::InvalidArgumentError(absl::StrFormat(
      "needs %d bytes, but %s ends %d bytes behind its start; allocate or register all of it",
      bytes, entry->region == kHeapRegion ? "the heap" : "the registered buffer",
      entry->end - address));
}

std::optional<RegionMap::Entry> RegionMap::Find(uint64_t address) const {
  if (heap_.begin <= address && address < heap_.end) return heap_;
  if (counts_.begin <= address && address < counts_.end) return counts_;
  absl::ReaderMutexLock lock(&mutex_);
  const auto found = registered_.upper_bound(address);
  if (found == registered_.end() || address < found->second.begin) return std::nullopt;
  return found->second;
}

}  // namespace expertd::client
