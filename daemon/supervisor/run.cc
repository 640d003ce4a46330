#include "daemon/supervisor/run.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>

#include <cerrno>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "daemon/supervisor/children.h"
#include "daemon/supervisor/event_loop.h"
#include "daemon/supervisor/fd_front.h"
#include "daemon/supervisor/grpc_front.h"
#include "daemon/supervisor/listener.h"
#include "daemon/supervisor/registry.h"
#include "proto/fd_socket.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

absl::StatusOr<Fd> Own(int fd, absl::string_view action) {
  if (fd < 0) return absl::ErrnoToStatus(errno, action);
  return Fd(fd);
}

/// Blocks the signals in this thread, and so in all later ones, and delivers them by descriptor.
absl::StatusOr<Fd> CatchSignals() {
  // If the daemon's parent ignored SIGCHLD, engines would vanish without being reported.
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return Own(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC), "cannot catch signals");
}

/// Readable once the parent has ended. PR_SET_PDEATHSIG would follow one of its threads instead.
absl::StatusOr<Fd> OpenParent() {
  const pid_t parent = getppid();
  auto fd = Own(static_cast<int>(syscall(SYS_pidfd_open, parent, 0)), "cannot watch the parent");
  if (getppid() != parent) return absl::CancelledError("the parent has ended");
  return fd;
}

/// Each rank takes five descriptors, and the usual soft limit is 1,024.
void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Supervisor {
 public:
  Supervisor(const Settings& settings, EventLoop loop, Fd signals, Fd timer)
      : settings_(settings),
        loop_(std::move(loop)),
        signals_(std::move(signals)),
        children_(std::move(timer), settings.log_level),
        registry_(children_),
        grpc_front_(settings, loop_, registry_),
        fd_front_(settings, loop_, registry_) {}

  absl::Status Run(const std::string& socket) {
    EXPERTD_RETURN_IF_ERROR(loop_.Watch(signals_.get(), EPOLLIN, [this] { OnSignal(); }));
    EXPERTD_RETURN_IF_ERROR(
        loop_.Watch(children_.timer(), EPOLLIN, [this] { children_.KillOverdue(); }));
    if (settings_.exit_with_parent) {
      EXPERTD_ASSIGN_OR_RETURN(parent_, OpenParent());
      EXPERTD_RETURN_IF_ERROR(loop_.Watch(parent_.get(), EPOLLIN, [this] {
        loop_.Forget(parent_.get());
        Stop("the parent has ended");
      }));
    }
    EXPERTD_RETURN_IF_ERROR(Listen(socket, SOCK_STREAM, grpc_front_));
    EXPERTD_RETURN_IF_ERROR(Listen(FdSocketPath(socket), SOCK_SEQPACKET, fd_front_));
    Log(LogLevel::kInfo, absl::StrCat("expertd " EXPERTD_VERSION " is listening at ", socket));

    while (!stopping_ || !children_.empty()) loop_.RunOne();
    return absl::OkStatus();
  }

 private:
  template <class Front>
  absl::Status Listen(const std::string& path, int type, Front& front) {
    EXPERTD_ASSIGN_OR_RETURN(auto bound, Listener::Bind(path, type));
    Listener& listener = *listeners_.emplace_back(std::move(bound));
    return loop_.Watch(listener.fd(), EPOLLIN, [&listener, &front] {
      if (std::optional<Accepted> accepted = listener.Accept()) front.Adopt(*std::move(accepted));
    });
  }

  void OnSignal() {
    signalfd_siginfo signal{};
    if (read(signals_.get(), &signal, sizeof signal) != sizeof signal) return;
    if (signal.ssi_signo == SIGCHLD) {
      children_.Reap();
    } else {
      Stop(signal.ssi_signo == SIGINT ? "got SIGINT" : "got SIGTERM");
    }
  }

  void Stop(absl::string_view reason) {
    if (std::exchange(stopping_, true)) return;
    Log(LogLevel::kInfo, absl::StrCat("stopping: ", reason));
    // The gRPC socket goes last, as a successor takes its absence to mean that both are free.
    for (; !listeners_.empty(); listeners_.pop_back()) loop_.Forget(listeners_.back()->fd());
    grpc_front_.ReportStopping();
    registry_.Close();
  }

  const Settings& settings_;
  EventLoop loop_;
  const Fd signals_;
  Fd parent_;
  Children children_;
  Registry registry_;
  GrpcFront grpc_front_;
  FdFront fd_front_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  bool stopping_ = false;
};

}  // namespace

absl::Status RunSupervisor(const Settings& settings) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string socket, SocketPath(settings.socket));
  RaiseFileLimit();
  EXPERTD_ASSIGN_OR_RETURN(Fd signals, CatchSignals());
  EXPERTD_ASSIGN_OR_RETURN(
      Fd timer, Own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "cannot create a timer"));
  EXPERTD_ASSIGN_OR_RETURN(EventLoop loop, EventLoop::Create());
  return Supervisor(settings, std::move(loop), std::move(signals), std::move(timer)).Run(socket);
}

}  // namespace expertd
