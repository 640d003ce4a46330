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
  /// The same, and lets no other call come before `queue` has put its work on the stream.
  absl::Status Follow(Stream stream, absl::FunctionRef<absl::Status()> queue)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// The same, but the work waits only for that of the earlier `queue`s, and so can run beside what
  /// others have put behind that. This takes an event behind each such work, which is recorded from
  /// the first of these calls on. That call, and one that begins a capture, only follow.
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
  /// Lies behind the work of the last `queue`, once the order `marks_`.
  const Streams::Event mark_;
  absl::Mutex mutex_;
  bool marks_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<uint64_t> capture_of_mark_ ABSL_GUARDED_BY(mutex_);
  std::optional<Stream> last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd::client
