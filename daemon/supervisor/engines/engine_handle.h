#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "daemon/supervisor/engines/adoption_sockets.h"
#include "daemon/supervisor/engines/children.h"
#include "daemon/supervisor/engines/engine_client.h"

namespace expertd {

/// A rank's engine, across all the processes that serve as it: the first, an adopted one, and their
/// replacements. It is thread-safe, and never holds its lock during a spawn or a call.
class EngineHandle {
 public:
  /// Sends a new process its first requests. `adoption_socket` is invalid unless it is adoptable.
  using Setup = absl::FunctionRef<absl::Status(EngineClient& client, Fd adoption_socket)>;

  /// `name` is for errors, as in "the engine of rank 2". If `adoptable`, each process gets an
  /// adoption socket.
  EngineHandle(std::string name, Children& children, const AdoptionSockets& adoption_sockets,
               bool adoptable)
      : name_(std::move(name)),
        children_(children),
        adoption_sockets_(adoption_sockets),
        adoptable_(adoptable) {}

  // The next three call `on_exit` only for a process that they have started or adopted. `on_exit`
  // must keep this object alive, and lead to MarkExited().

  /// Starts the first process.
  absl::Status Start(Children::OnExit on_exit, Setup setup) ABSL_LOCKS_EXCLUDED(mutex_);
  /// If the process has ended, starts another, which takes no other call until `setup` returns.
  /// Returns whether it started one. It first waits for any replacement that is under way.
  absl::StatusOr<bool> Replace(Children::OnExit on_exit, Setup setup) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Takes charge of an earlier supervisor's process.
  absl::Status Adopt(std::shared_ptr<EngineClient> client, pid_t pid, std::string adoption_socket,
                     Children::OnExit on_exit) ABSL_LOCKS_EXCLUDED(mutex_);

  /// As EngineClient::Call(). UNAVAILABLE while no process is ready.
  absl::StatusOr<EngineClient::Answer> Call(wire::Request request, std::span<const int> fds = {},
                                            absl::Duration limit = absl::InfiniteDuration())
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Runs `change` wholly before or wholly after any replacement. It is for changes that a new
  /// process has to replay, and so must not see half done.
  absl::Status BetweenReplacements(absl::FunctionRef<absl::Status()> change)
      ABSL_LOCKS_EXCLUDED(mutex_);
  std::vector<wire::LinkError> TakeLinkErrors() ABSL_LOCKS_EXCLUDED(mutex_);

  /// From now on no process starts, and no new supervisor can adopt the running one.
  void Retire() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Retires the engine and tells its process to end, without waiting.
  void Dismiss() ABSL_LOCKS_EXCLUDED(mutex_);

  void MarkExited() ABSL_LOCKS_EXCLUDED(mutex_);
  void AwaitExit() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// Whether no process runs, and Start() can no longer start one.
  bool exited() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// The latest process's pid, or 0 while there is none.
  pid_t pid() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  enum class Stage { kUnstarted, kRunning, kExited };

  struct Process {
    std::shared_ptr<EngineClient> client;
    /// The name of its adoption socket, if it has one.
    std::string adoption_socket;
    /// 0 until the spawn has returned.
    pid_t pid = 0;
  };

  /// The caller has set `launching_`, and so is the only one to start a process.
  absl::Status Launch(Children::OnExit on_exit, Setup setup, bool replaces)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<Process> Spawn(Children::OnExit on_exit, Fd& adoption_socket)
      ABSL_LOCKS_EXCLUDED(mutex_);
  Children::OnExit RemovingSocket(std::string adoption_socket, Children::OnExit on_exit) const;
  void End(const Process& process) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  Children& children_;
  const AdoptionSockets& adoption_sockets_;
  const bool adoptable_;

  mutable absl::Mutex mutex_;
  mutable Condition changed_;
  Stage stage_ ABSL_GUARDED_BY(mutex_) = Stage::kUnstarted;
  Process process_ ABSL_GUARDED_BY(mutex_);
  /// Whether Start() or Replace() is under way.
  bool launching_ ABSL_GUARDED_BY(mutex_) = false;
  /// Calls of BetweenReplacements() that are under way.
  int changes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool retired_ ABSL_GUARDED_BY(mutex_) = false;
  bool dismissed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace expertd
