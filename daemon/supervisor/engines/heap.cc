#include "daemon/supervisor/engines/heap.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_format.h"
#include "kernels/abi/window.h"

namespace expertd {

Heap::Heap(uint64_t bytes, Ranges buffers)
    : bytes_(bytes / kHeapAlignment * kHeapAlignment), buffers_(std::move(buffers)) {
  uint64_t end = 0;
  for (const auto& [offset, size] : buffers_) {
    AddGap(end, offset - end);
    end = offset + size;
    used_bytes_ += size;
  }
  AddGap(end, bytes_ - end);
}

absl::StatusOr<uint64_t> Heap::Allocate(uint64_t bytes) {
  // Every gap is a multiple of the alignment, so one that holds `bytes` holds it rounded up.
  const auto best = gaps_by_size_.lower_bound({bytes, 0});
  if (best == gaps_by_size_.end()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "cannot allocate %d bytes: the heap has %d, of which %d are free, at most %d in one piece; "
        "join with a larger `heap_bytes`",
        bytes, bytes_, bytes_ - used_bytes_, gaps_.empty() ? 0 : gaps_by_size_.rbegin()->first));
  }
  const auto [gap_bytes, offset] = *best;
  const uint64_t taken = std::max(AlignUp(bytes, kHeapAlignment), kHeapAlignment);
  RemoveGap(gaps_.find(offset));
  AddGap(offset + taken, gap_bytes - taken);
  buffers_[offset] = taken;
  used_bytes_ += taken;
  return offset;
}

absl::Status Heap::Free(uint64_t offset) {
  const auto buffer = buffers_.find(offset);
  if (buffer == buffers_.end()) {
    return absl::NotFoundError(
        absl::StrFormat("no allocated buffer begins at offset %d of the heap", offset));
  }
  uint64_t begin = offset;
  uint64_t end = offset + buffer->second;
  used_bytes_ -= buffer->second;
  buffers_.erase(buffer);

  if (const auto after = gaps_.find(end); after != gaps_.end()) {
    end += after->second;
    RemoveGap(after);
  }
  if (const auto next = gaps_.lower_bound(begin); next != gaps_.begin()) {
    if (const auto before = std::prev(next); before->first + before->second == begin) {
      begin = before->first;
      RemoveGap(before);
    }
  }
  AddGap(begin, end - begin);
  return absl::OkStatus();
}

void Heap::AddGap(uint64_t offset, uint64_t bytes) {
  if (bytes == 0) return;
  gaps_[offset] = bytes;
  gaps_by_size_.emplace(bytes, offset);
}

void Heap::RemoveGap(Ranges::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace expertd
