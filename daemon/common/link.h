#pragma once

#include <google/protobuf/message_lite.h>

#include <span>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// The argument that makes the program an engine, and the descriptor at which it finds its link.
inline constexpr char kEngineArgument[] = "--engine";
constexpr int kEngineLinkFd = 3;

/// One end of the stream socket between the supervisor and an engine. It carries length-prefixed
/// messages, with descriptors attached.
class Link {
 public:
  explicit Link(Fd socket) : socket_(std::move(socket)) {}

  /// Any thread may send, and none waits beyond its own `deadline`, which is on the steady clock.
  /// If that passes in the middle of a message, the next call sends the rest first.
  absl::Status Send(const google::protobuf::MessageLite& message, std::span<const int> fds = {},
                    absl::Time deadline = absl::InfiniteFuture()) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Waits for a message, and returns its descriptors. One thread receives. The end of the stream
  /// is an UNAVAILABLE error.
  absl::StatusOr<std::vector<Fd>> Receive(google::protobuf::MessageLite& message);

  /// Switches to a duplicate of `socket`, if its peer is a process of this user. Only the receiving
  /// thread may call it.
  bool Replace(int socket) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Ends the stream for the other side's Receive(), or for this side's. Neither call blocks.
  void CloseSending();
  void CloseReceiving();

 private:
  /// Sends as much of `unsent_` as the socket takes.
  absl::Status Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Fill(std::span<char> bytes, std::vector<Fd>& fds);

  const Fd socket_;
  /// Held only around non-blocking sends.
  absl::Mutex mutex_;
  /// The rest of a partly sent message. Whichever sender comes next continues it.
  std::string_view unsent_ ABSL_GUARDED_BY(mutex_);
  std::string frame_ ABSL_GUARDED_BY(mutex_);
  /// Counts the messages put in `frame_`, so that a sender can tell when its own has been sent.
  uint64_t begun_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace expertd
