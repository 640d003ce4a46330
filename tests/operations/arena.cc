#include "tests/operations/arena.h"

#include "absl/strings/str_cat.h"

namespace expertd::test {

absl::StatusOr<Mapping> Arena::Take(uint64_t bytes) {
  bytes = AlignUp(bytes + 1, kHeapAlignment);
  absl::MutexLock lock(&mutex_);
  uint64_t start = 0;
  for (const auto& [begin, end] : taken_) {
    if (start + bytes <= begin) break;
    start = end;
  }
  if (start + bytes > bytes_) {
    return absl::ResourceExhaustedError(absl::StrCat("the test's arena has no ", bytes, " bytes"));
  }
  taken_[start] = start + bytes;
  return Mapping(memory_.get() + start, [this, start](std::byte*) {
    absl::MutexLock release_lock(&mutex_);
    taken_.erase(start);
  });
}

}  // namespace expertd::test
