#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// What a successor must know that is in neither the settings nor a checkpoint. The file lies
/// beside the socket, and is complete at every moment. It is thread-safe.
class StateFile {
 public:
  struct State {
    /// Whether an operator has drained the daemon.
    bool drained = false;
    /// The ports that the daemon has bound, or 0.
    int peer_port = 0;
    int metrics_port = 0;
  };

  /// Reads what a predecessor has left. Only the supervisor that has bound the socket may call it.
  static absl::StatusOr<std::unique_ptr<StateFile>> Open(const std::string& daemon_socket);
  /// Removes a file that nothing has been written to.
  ~StateFile();

  State state() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// Changes the state and writes it. A file that cannot be written is logged, and stops nothing.
  void Update(absl::FunctionRef<void(State&)> change) ABSL_LOCKS_EXCLUDED(mutex_);
  /// For a clean stop, after which the next daemon starts afresh.
  void Remove() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  StateFile(std::string path, Fd file, State state)
      : path_(std::move(path)), file_(std::move(file)), state_(state) {}

  const std::string path_;
  mutable absl::Mutex mutex_;
  Fd file_ ABSL_GUARDED_BY(mutex_);
  State state_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
