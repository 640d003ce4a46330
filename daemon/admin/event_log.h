#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "expertd/v1/admin.pb.h"

namespace expertd {

/// The daemon's most recent events. It keeps no state per reader, so a reader can neither block a
/// writer nor make the log grow. It is thread-safe, and any other lock may be held around Add().
class EventLog {
 public:
  static constexpr size_t kKept = 4096;

  /// Sequence numbers start at the date in microseconds, so that those of an earlier supervisor are
  /// not taken for this one's.
  EventLog() : origin_(absl::ToUnixMicros(WallNow())), last_(origin_) {}

  /// Gives the event its sequence number and timestamp, and appends it.
  void Add(v1::Event event) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends all waits, for good.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);
  bool closed() const ABSL_LOCKS_EXCLUDED(mutex_);
  uint64_t last() const ABSL_LOCKS_EXCLUDED(mutex_);

  /// Returns a batch of the events after number `after`, or from the start if that is 0. The first
  /// is EVENT_KIND_MISSED if there is a gap. Waits up to `limit` for an event, and may return none.
  std::vector<v1::Event> Read(uint64_t after, absl::Duration limit) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const uint64_t origin_;
  mutable absl::Mutex mutex_;
  Condition added_;
  std::deque<v1::Event> events_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

/// Makes an event that only tells a reader its position. It is not stored in the log.
v1::Event MarkPosition(v1::EventKind kind, uint64_t sequence, const char* message);

}  // namespace expertd
