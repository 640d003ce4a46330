// A daemon of a test's own.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "tests/support/log_pipe.h"

namespace expertd::test {

/// The path of a program that is built into the same folder as the running one.
std::string ProgramPath(std::string_view name);

/// An `expertd` child process on a socket in a new temporary folder. Starting it touches neither
/// gRPC nor CUDA. It gets SIGTERM when this object, or the thread that started it, ends.
class Daemon {
 public:
  /// Returns once the socket accepts connections. `flags` follow `--socket`, and the words of
  /// `prefix` come before the program. Unless a flag says otherwise, SIGTERM gives groups no grace.
  /// With `piped_log`, its log passes through log_pipe().
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const std::vector<std::string>& flags = {},
                                                       const std::vector<std::string>& prefix = {},
                                                       bool piped_log = false);

  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  const std::string& socket() const { return socket_; }
  /// -1 once it has been stopped.
  pid_t pid() const { return pid_; }
  /// All that the daemon and its engines have printed.
  std::string Log() const;
  /// Whether `words` come to be in that. A line is written a moment after what it tells of.
  bool Logs(std::string_view words) const;
  LogPipe& log_pipe() const { return *log_pipe_; }

  /// Where its peer service is, which it logs at the level `info`.
  absl::StatusOr<std::string> AwaitPeerAddress();

  /// Kills the supervisor, and no engine.
  void Kill();
  /// Starts a daemon that has ended again, on the same socket.
  absl::Status Restart(const std::vector<std::string>& flags);

  /// Sends SIGTERM and waits. Fails unless the daemon exits with status 0 within a minute. One that
  /// does not exit is left running, as its engines may have kernels on a shared GPU.
  absl::Status Stop();

 private:
  Daemon(const std::string& folder, std::vector<std::string> prefix);

  absl::Status Spawn(const std::vector<std::string>& flags);
  absl::Status AwaitStart(const std::function<bool()>& started);

  const std::string folder_;
  const std::string socket_;
  const std::string log_;
  const std::vector<std::string> prefix_;
  std::unique_ptr<LogPipe> log_pipe_;
  pid_t pid_ = -1;
};

}  // namespace expertd::test
