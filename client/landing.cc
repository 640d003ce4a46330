#include "client/landing.h"

#include <algorithm>
#include <atomic>

#include "base/clock.h"

namespace expertd::client {
namespace {

constexpr int32_t kNotLanded = -1;
/// How often to query the stream. A query takes about a microsecond, during which the counts are
/// not polled.
constexpr absl::Duration kStreamCheck = absl::Microseconds(20);

}  // namespace

void Landing::Clear(std::span<int32_t> room, int sources, int experts) {
  words_ = room.first(sources + experts);
  sources_ = sources;
  std::ranges::fill(words_, kNotLanded);
}

absl::StatusOr<bool> Landing::Await(Streams& streams, Stream stream, absl::Duration limit) {
  const absl::Time start = SteadyNow();
  for (absl::Time checked = start; !HaveLanded();) {
    const absl::Time now = SteadyNow();
    if (now - checked < kStreamCheck) continue;
    checked = now;
    EXPERTD_ASSIGN_OR_RETURN(const bool idle, streams.IsIdle(stream));
    if (idle) break;
    if (now - start >= limit) return false;
  }
  // A count that never ran has written nothing.
  std::ranges::replace(words_, kNotLanded, 0);
  return true;
}

// A failed count writes zeros, and its failure is visible only once its kernel has ended. So if all
// counts are zero, Await() goes on until the stream is idle.
bool Landing::HaveLanded() const {
  bool any = false;
  for (int32_t& word : words_) {
    const int32_t count = std::atomic_ref(word).load(std::memory_order_acquire);
    if (count == kNotLanded) return false;
    any |= count != 0;
  }
  return any;
}

}  // namespace expertd::client
