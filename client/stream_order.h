#pragma once

#include <memory>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "client/streams.h"

namespace expertd::client {

/// Makes work run in the order of the calls, whichever streams it is queued on. It makes no call to
/// the device while the stream stays the same.
class StreamOrder {
 public:
  static absl::StatusOr<std::shared_ptr<StreamOrder>> Create(std::shared_ptr<Streams> streams);

  StreamOrder(std::shared_ptr<Streams> streams, Streams::Event event)
      : streams_(std::move(streams)), event_(std::move(event)) {}

  /// Orders `stream` behind the stream of the last call.
  absl::Status Follow(Stream stream) ABSL_LOCKS_EXCLUDED(mutex_);
  /// The same, and lets no other call come before `queue` has put its work on the stream.
  absl::Status Follow(Stream stream, absl::FunctionRef<absl::Status()> queue)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// As Follow(), and also behind `origin`.
  absl::Status Fork(Stream stream, Stream origin) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Status MoveTo(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Streams> streams_;
  const Streams::Event event_;
  absl::Mutex mutex_;
  std::optional<Stream> last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd::client
