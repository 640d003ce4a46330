#pragma once

#include <google/protobuf/message_lite.h>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// A file in memory with one message, for the supervisor's successor. Engines hold its descriptor,
/// and no worker does. It is not thread-safe.
class Ledger {
 public:
  static absl::StatusOr<Ledger> Create();
  explicit Ledger(Fd file) : file_(std::move(file)) {}

  /// Replaces the message. A process that is killed meanwhile leaves the old one.
  void Write(const google::protobuf::MessageLite& message) const;
  absl::Status Read(google::protobuf::MessageLite& message) const;

  int fd() const { return file_.get(); }

 private:
  Fd file_;
};

}  // namespace expertd
