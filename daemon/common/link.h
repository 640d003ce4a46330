#pragma once

#include <google/protobuf/message_lite.h>

#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// The argument that makes the program an engine, and the descriptor at which it finds its link.
inline constexpr char kEngineArgument[] = "--engine";
constexpr int kEngineLinkFd = 3;

/// One end of the stream socket between the supervisor and an engine. It carries messages, each
/// behind its length, and descriptors with them.
class Link {
 public:
  explicit Link(Fd socket) : socket_(std::move(socket)) {}

  /// Any thread may send.
  absl::Status Send(const google::protobuf::MessageLite& message, std::span<const int> fds = {})
      ABSL_LOCKS_EXCLUDED(send_mutex_);

  /// Waits for a message, and returns its descriptors. One thread receives. The end of the stream
  /// is an UNAVAILABLE error.
  absl::StatusOr<std::vector<Fd>> Receive(google::protobuf::MessageLite& message);

  /// Goes on over a copy of `socket`, if a process of this user is at its other end. It is for the
  /// thread that receives.
  bool Replace(int socket) ABSL_LOCKS_EXCLUDED(send_mutex_);

  /// Ends the stream for the other side's Receive(), or for this side's. Neither call blocks.
  void CloseSending();
  void CloseReceiving();

 private:
  absl::Status Fill(std::span<char> bytes, std::vector<Fd>& fds);

  const Fd socket_;
  absl::Mutex send_mutex_;
};

}  // namespace expertd
