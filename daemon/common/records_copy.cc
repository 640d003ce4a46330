#include "daemon/common/records_copy.h"

#include "base/clock.h"
#include "base/futex.h"
#include "kernels/abi/atomics.h"

namespace expertd {

uint64_t AskForCopy(RecordsCopy& copy) {
  const uint64_t ticket = AddAcquireRelease(copy.asked, 1) + 1;
  WakeSleepers(copy.asked);
  return ticket;
}

void AwaitAsking(RecordsCopy& copy, uint64_t seen, absl::Duration limit) {
  const timespec timeout = absl::ToTimespec(limit);
  SleepOn(copy.asked, seen, &timeout);
}

RecordsRead ReadCopy(const RecordsCopy& copy, uint64_t ticket, absl::Time deadline) {
  auto read = std::make_unique<RecordsCopy>();
  for (;; absl::SleepFor(absl::Microseconds(200))) {
    const bool answered = static_cast<int64_t>(LoadAcquire(copy.answered) - ticket) >= 0;
    const uint64_t version = LoadAcquire(copy.version);
    const bool late = SteadyNow() >= deadline;
    if (!late && (!answered || version % 2 != 0)) continue;
    *read = copy;
    // Orders the copy before this load. A fence would do, but ThreadSanitizer builds refuse fences.
    const bool whole = AddAcquireRelease(const_cast<uint64_t&>(copy.version), 0) == version;
    if (whole || late) return {std::move(read), !answered};
  }
}

}  // namespace expertd
