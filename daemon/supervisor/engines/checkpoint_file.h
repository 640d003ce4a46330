#pragma once

#include <google/protobuf/message_lite.h>

#include "base/fd.h"
#include "base/status.h"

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

}  // namespace expertd
