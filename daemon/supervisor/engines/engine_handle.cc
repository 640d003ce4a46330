#include "daemon/supervisor/engines/engine_handle.h"

#include <sys/socket.h>

#include <cerrno>
#include <utility>

namespace expertd {

absl::Status EngineHandle::Start(Children::OnExit on_exit, Setup setup) {
  {
    const absl::MutexLock lock(&mutex_);
    if (retired_) return absl::CancelledError(name_ + " is no longer wanted");
    if (stage_ != Stage::kUnstarted) return absl::InternalError(name_ + " was started twice");
    stage_ = Stage::kRunning;
    launching_ = true;
  }
  return Launch(std::move(on_exit), setup, /*replaces=*/false);
}

absl::StatusOr<bool> EngineHandle::Replace(Children::OnExit on_exit, Setup setup) {
  {
    const absl::MutexLock lock(&mutex_);
    // A change's calls fail at once if the process has ended, so the wait for `changes_` is short.
    while (launching_ || (stage_ == Stage::kExited && changes_ > 0)) {
      changed_.WaitFor(mutex_, absl::InfiniteDuration());
    }
    if (stage_ != Stage::kExited) return false;
    if (retired_) return absl::CancelledError(name_ + " is no longer wanted");
    stage_ = Stage::kRunning;
    launching_ = true;
    process_.pid = 0;
  }
  EXPERTD_RETURN_IF_ERROR(Launch(std::move(on_exit), setup, /*replaces=*/true));
  return true;
}

absl::Status EngineHandle::Launch(Children::OnExit on_exit, Setup setup, bool replaces) {
  Fd adoption_socket;
  const absl::StatusOr<Process> process = Spawn(std::move(on_exit), adoption_socket);
  absl::Status status =
      process.ok() ? setup(*process->client, std::move(adoption_socket)) : process.status();
  const absl::MutexLock lock(&mutex_);
  if (!process.ok()) stage_ = Stage::kExited;
  // Only a failed replacement is ended here. The owner dismisses a failed first process itself, or
  // it would take the exit for a crash.
  if (process.ok() && !status.ok() && replaces) End(*process);
  launching_ = false;
  changed_.SignalAll();
  return status;
}

absl::StatusOr<EngineHandle::Process> EngineHandle::Spawn(Children::OnExit on_exit,
                                                          Fd& adoption_socket) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a socket for an engine");
  }
  const Fd theirs(ends[1]);
  Process process{std::make_shared<EngineClient>(Fd(ends[0]), name_)};
  if (adoptable_) {
    EXPERTD_ASSIGN_OR_RETURN(AdoptionSockets::AdoptionSocket created, adoption_sockets_.Create());
    process.adoption_socket = std::move(created.name);
    adoption_socket = std::move(created.socket);
  }
  // From here on Retire() and Dismiss() find the adoption socket and the link.
  const auto admit = [&] {
    const absl::MutexLock lock(&mutex_);
    if (retired_) return absl::CancelledError(name_ + " is no longer wanted");
    process_ = process;
    return absl::OkStatus();
  };
  const absl::StatusOr<pid_t> pid = children_.Spawn(
      theirs.get(), RemovingSocket(process.adoption_socket, std::move(on_exit)), admit);
  if (!pid.ok()) {
    adoption_sockets_.Remove(process.adoption_socket);
    return pid.status();
  }
  const absl::MutexLock lock(&mutex_);
  process_.pid = process.pid = *pid;
  if (dismissed_) End(process);
  return process;
}

absl::Status EngineHandle::Adopt(std::shared_ptr<EngineClient> client, pid_t pid,
                                 std::string adoption_socket, Children::OnExit on_exit) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(
      children_.Adopt(pid, RemovingSocket(adoption_socket, std::move(on_exit))));
  process_ = {std::move(client), std::move(adoption_socket), pid};
  stage_ = Stage::kRunning;
  return absl::OkStatus();
}

Children::OnExit EngineHandle::RemovingSocket(std::string adoption_socket,
                                              Children::OnExit on_exit) const {
  return [this, adoption_socket = std::move(adoption_socket), on_exit = std::move(on_exit)](
             pid_t pid, const std::string& how) {
    adoption_sockets_.Remove(adoption_socket);
    on_exit(pid, how);
  };
}

absl::StatusOr<EngineClient::Answer> EngineHandle::Call(wire::Request request,
                                                        std::span<const int> fds,
                                                        absl::Duration limit) {
  std::shared_ptr<EngineClient> client;
  {
    const absl::MutexLock lock(&mutex_);
    if (!launching_) client = process_.client;
  }
  if (client == nullptr) return absl::UnavailableError(name_ + " is not running");
  return client->Call(std::move(request), fds, limit);
}

absl::Status EngineHandle::BetweenReplacements(absl::FunctionRef<absl::Status()> change) {
  {
    const absl::MutexLock lock(&mutex_);
    while (launching_) changed_.WaitFor(mutex_, absl::InfiniteDuration());
    ++changes_;
  }
  absl::Status status = change();
  const absl::MutexLock lock(&mutex_);
  --changes_;
  changed_.SignalAll();
  return status;
}

std::vector<wire::LinkError> EngineHandle::TakeLinkErrors() {
  std::shared_ptr<EngineClient> client;
  {
    const absl::MutexLock lock(&mutex_);
    client = process_.client;
  }
  return client == nullptr ? std::vector<wire::LinkError>() : client->TakeLinkErrors();
}

void EngineHandle::Retire() {
  const absl::MutexLock lock(&mutex_);
  retired_ = true;
  adoption_sockets_.Remove(process_.adoption_socket);
  if (stage_ == Stage::kUnstarted) stage_ = Stage::kExited;
  changed_.SignalAll();
}

void EngineHandle::Dismiss() {
  Retire();
  const absl::MutexLock lock(&mutex_);
  dismissed_ = true;
  End(process_);
}

void EngineHandle::End(const Process& process) {
  if (process.client != nullptr) process.client->Close();
  if (stage_ == Stage::kRunning) children_.Dismiss(process.pid);
}

void EngineHandle::MarkExited() {
  const absl::MutexLock lock(&mutex_);
  if (stage_ == Stage::kRunning) stage_ = Stage::kExited;
  changed_.SignalAll();
}

void EngineHandle::AwaitExit() const {
  const absl::MutexLock lock(&mutex_);
  while (stage_ != Stage::kExited) changed_.WaitFor(mutex_, absl::InfiniteDuration());
}

bool EngineHandle::exited() const {
  const absl::MutexLock lock(&mutex_);
  return stage_ == Stage::kExited;
}

pid_t EngineHandle::pid() const {
  const absl::MutexLock lock(&mutex_);
  return process_.pid;
}

}  // namespace expertd
