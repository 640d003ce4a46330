#pragma once

#include <memory>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "client/streams.h"

namespace expertd::client {

/// Makes work run in the order of the calls, whichever streams it is queued on. It makes no call to
/// the device while the stream stays the same, unless Overtake() has been used.
class StreamOrder {
 public:
  static absl::StatusOr<std::shared_ptr<StreamOrder>> Create(std::shared_ptr<Streams> streams);

  StreamOrder(std::shared_ptr<Streams> streams, Streams::Event event, Streams::Event mark)
      : streams_(std::move(streams)), event_(std::move(event)), mark_(std::move(mark)) {}

  /// Orders `stream` behind the stream of the last call.
  absl::Status Follow(Stream stream) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Follow(), then `queue`, with no other call in between.
  absl::Status Follow(Stream stream, absl::FunctionRef<absl::Status()> queue)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// As Follow(), but the work waits only for the work of earlier `queue` calls, and can overlap
  /// whatever else is on their streams. That needs an event after each `queue`, which is recorded
  /// only from the first Overtake() on. So the first Overtake(), and the first in a capture, only
  /// follow.
  absl::Status Overtake(Stream stream, absl::FunctionRef<absl::Status()> queue)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// As Follow(), and also behind `origin`.
  absl::Status Fork(Stream stream, Stream origin) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Status MoveTo(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Wait(Stream stream, Stream other) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Mark(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Streams> streams_;
  const Streams::Event event_;
  /// Recorded after the work of the last `queue`, once `marks_` is set.
  const Streams::Event mark_;
  absl::Mutex mutex_;
  bool marks_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<uint64_t> capture_of_mark_ ABSL_GUARDED_BY(mutex_);
  std::optional<Stream> last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd::client
