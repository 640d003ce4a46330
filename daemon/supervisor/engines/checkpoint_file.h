#pragma once

#include <google/protobuf/message_lite.h>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// A file in memory with one message, for the supervisor's successor. Engines hold its descriptor,
/// and no worker does. It is not thread-safe.
class CheckpointFile {
 public:
  static absl::StatusOr<CheckpointFile> Create();
  explicit CheckpointFile(Fd file) : file_(std::move(file)) {}

  /// Replaces the message. A process that is killed meanwhile leaves the old one, as does an error,
  /// which is logged. Returns whether the new one is in place.
  bool Write(const google::protobuf::MessageLite& message) const;
  /// The same for a message that Read() merges into the present one, at the cost of `more` alone.
  bool Append(const google::protobuf::MessageLite& more) const;
  absl::Status Read(google::protobuf::MessageLite& message) const;

  /// The size of the message.
  uint64_t bytes() const;
  int fd() const { return file_.get(); }

 private:
  Fd file_;
};

}  // namespace expertd
