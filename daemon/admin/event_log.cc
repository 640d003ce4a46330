#include "daemon/admin/event_log.h"

#include <utility>

namespace expertd {
namespace {

/// A reader copies no more than this many events while it has the lock.
constexpr size_t kBatch = 64;

}  // namespace

void EventLog::Add(v1::Event event) {
  const absl::MutexLock lock(&mutex_);
  event.set_sequence(++last_);
  event.set_time_ms(absl::ToUnixMillis(WallNow()));
  if (events_.size() == kKept) events_.pop_front();
  events_.push_back(std::move(event));
  added_.SignalAll();
}

void EventLog::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  added_.SignalAll();
}

bool EventLog::closed() const {
  const absl::MutexLock lock(&mutex_);
  return closed_;
}

uint64_t EventLog::last() const {
  const absl::MutexLock lock(&mutex_);
  return last_;
}

std::vector<v1::Event> EventLog::Read(uint64_t after, absl::Duration limit) {
  const absl::MutexLock lock(&mutex_);
  if (after == 0) after = origin_;
  if (after == last_ && !closed_) added_.WaitFor(mutex_, limit);
  std::vector<v1::Event> batch;
  const uint64_t dropped = last_ - events_.size();
  if (after < dropped || after > last_) {
    const bool foreign = after < origin_ || after > last_;
    batch.push_back(MarkPosition(v1::EVENT_KIND_MISSED, dropped,
                                 foreign ? "events may be missing here, as the supervisor is new"
                                         : "events are missing here, as only the last are kept"));
    after = dropped;
  }
  for (; after < last_ && batch.size() < kBatch; ++after) batch.push_back(events_[after - dropped]);
  return batch;
}

v1::Event MarkPosition(v1::EventKind kind, uint64_t sequence, const char* message) {
  v1::Event event;
  event.set_sequence(sequence);
  event.set_time_ms(absl::ToUnixMillis(WallNow()));
  event.set_kind(kind);
  event.set_message(message);
  return event;
}

}  // namespace expertd
