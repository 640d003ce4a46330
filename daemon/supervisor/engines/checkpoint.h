#pragma once

#include <google/protobuf/message_lite.h>

#include <cstdint>

#include "absl/synchronization/mutex.h"
#include "base/fd.h"
#include "base/status.h"
#include "daemon/common/engine.pb.h"
#include "daemon/supervisor/engines/heap.h"

namespace expertd {

/// A memfd that holds one message for the supervisor's successor. Engines hold its descriptor, and
/// no worker does. It is not thread-safe.
class CheckpointFile {
 public:
  static absl::StatusOr<CheckpointFile> Create();
  explicit CheckpointFile(Fd file) : file_(std::move(file)) {}

  /// Replaces the message atomically: a kill or an error, which is logged, leaves the old message.
  /// Returns whether the new one is in place.
  bool Write(const google::protobuf::MessageLite& message) const;
  /// As Write(), but appends `more`, which Read() merges into the message. Only `more` is written.
  bool Append(const google::protobuf::MessageLite& more) const;
  absl::Status Read(google::protobuf::MessageLite& message) const;

  /// The size of the message.
  uint64_t bytes() const;
  int fd() const { return file_.get(); }

 private:
  Fd file_;
};

/// The size of each buffer by its offset. A later entry for an offset replaces an earlier one.
Heap::Ranges BuffersOf(const wire::SavedMember& saved);

/// What a new supervisor needs to adopt a member, kept complete at every moment. A change to the
/// member's memory is appended to the file, which is compacted only once it has doubled. So a
/// change has a constant amortised cost, however many buffers there are. It is thread-safe.
class Checkpoint {
 public:
  explicit Checkpoint(CheckpointFile checkpoint_file) : file_(std::move(checkpoint_file)) {}

  /// The saved member, with one entry for each live buffer and region.
  absl::StatusOr<wire::SavedMember> Read() const ABSL_LOCKS_EXCLUDED(mutex_);

  /// Replaces all but the buffers and the regions.
  absl::Status SetTerms(wire::SavedMember terms) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status AddBuffer(uint64_t offset, uint64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status RemoveBuffer(uint64_t offset) { return AddBuffer(offset, 0); }
  absl::Status AddRegion(uint32_t number, const v1::RegisterRequest& memory)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status RemoveRegion(uint32_t number) ABSL_LOCKS_EXCLUDED(mutex_);

  int fd() const { return file_.fd(); }

 private:
  absl::StatusOr<wire::SavedMember> Fold() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Rewrite(const wire::SavedMember& saved) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Append(const wire::SavedMember& change) ABSL_LOCKS_EXCLUDED(mutex_);

  mutable absl::Mutex mutex_;
  const CheckpointFile file_;
  /// The file's size when this supervisor last compacted it.
  uint64_t folded_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace expertd
