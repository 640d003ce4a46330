#include "daemon/run_supervisor.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/common/process.h"
#include "daemon/common/secret.h"
#include "daemon/supervisor/callers/listener.h"
#include "daemon/supervisor/engines/children.h"
#include "daemon/supervisor/event_loop.h"
#include "daemon/supervisor/handover/reload.h"
#include "daemon/supervisor/handover/state_file.h"
#include "daemon/supervisor/registry.h"
#include "daemon/supervisor/rpc/fd_front.h"
#include "daemon/supervisor/rpc/grpc_front.h"
#include "daemon/transport/common/own_address.h"
#include "kernels/abi/limits.h"
#include "proto/fd_socket.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

absl::StatusOr<Fd> Own(int fd, absl::string_view action) {
  if (fd < 0) return absl::ErrnoToStatus(errno, action);
  return Fd(fd);
}

/// A pidfd of the parent. PR_SET_PDEATHSIG would fire as soon as the forking thread ends.
absl::StatusOr<Fd> OpenParent() {
  const pid_t parent = getppid();
  auto fd = Own(OpenProcess(parent).release(), "cannot watch the parent");
  if (getppid() != parent) return absl::CancelledError("the parent has ended");
  return fd;
}

/// Each rank takes several descriptors, and the usual soft limit is 1,024.
void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::StatusOr<Fd> CreateTimer() {
  return Own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "cannot create a timer");
}

void WarnOfLoopback(const std::string& peer_listen) {
  if (!NamesOnlyLoopback(peer_listen.substr(0, peer_listen.rfind(':')))) return;
  Log(LogLevel::kWarning,
      absl::StrCat("no other node can reach --peer-listen ", peer_listen,
                   ", as that name has only a loopback address here (see /etc/hosts); listen at "
                   "0.0.0.0 or at a numeric address"));
}

/// The resources whose acquisition can fail, gathered before the Supervisor is built.
struct Resources {
  static absl::StatusOr<Resources> Acquire(const Settings& settings) {
    EXPERTD_ASSIGN_OR_RETURN(EventLoop loop, EventLoop::Create());
    Resources all{std::move(loop)};
    const sigset_t signals = BlockSignals();
    EXPERTD_ASSIGN_OR_RETURN(all.signals, Own(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC),
                                              "cannot catch signals"));
    EXPERTD_ASSIGN_OR_RETURN(all.kill_timer, CreateTimer());
    EXPERTD_ASSIGN_OR_RETURN(all.drain_timer, CreateTimer());
    EXPERTD_ASSIGN_OR_RETURN(all.exits, Own(epoll_create1(EPOLL_CLOEXEC), "cannot watch engines"));
    EXPERTD_ASSIGN_OR_RETURN(all.id, NewSecret());
    EXPERTD_ASSIGN_OR_RETURN(all.socket, SocketPath(settings.socket));
    // Binding these sockets proves that no other supervisor runs here, so any engine behind an
    // adoption socket is free to adopt.
    EXPERTD_ASSIGN_OR_RETURN(all.grpc_listener, Listener::Bind(all.socket, SOCK_STREAM));
    EXPERTD_ASSIGN_OR_RETURN(all.fd_listener,
                             Listener::Bind(FdSocketPath(all.socket), SOCK_SEQPACKET));
    EXPERTD_ASSIGN_OR_RETURN(all.adoption_sockets, AdoptionSockets::Open(all.socket));
    EXPERTD_ASSIGN_OR_RETURN(all.state_file, StateFile::Open(all.socket));
    if (!settings.peer_listen.empty()) {
      EXPERTD_ASSIGN_OR_RETURN(all.peers,
                               Peers::Start(settings, all.state_file->state().peer_port));
      WarnOfLoopback(settings.peer_listen);
    }
    return all;
  }

  EventLoop loop;
  Fd signals;
  Fd kill_timer;
  Fd drain_timer;
  Fd exits;
  std::string id;
  std::string socket;
  // The gRPC socket closes last: a successor takes its absence to mean that all else is free.
  std::unique_ptr<Listener> grpc_listener;
  std::unique_ptr<Listener> fd_listener;
  std::unique_ptr<AdoptionSockets> adoption_sockets;
  std::unique_ptr<StateFile> state_file;
  std::unique_ptr<Peers> peers;
};

class Supervisor {
 public:
  Supervisor(const Settings& settings, const Invocation& invocation, Resources resources)
      : settings_(settings),
        invocation_(invocation),
        own_(std::move(resources)),
        loop_(own_.loop),
        children_(std::move(own_.kill_timer), std::move(own_.exits), settings.log_level),
        registry_(settings, children_, *own_.adoption_sockets, own_.peers.get(), own_.id),
        grpc_front_(settings, loop_, registry_, *own_.state_file),
        fd_front_(settings, loop_, registry_),
        reload_(loop_, invocation.command, [this](const auto& successor) { HandOver(successor); }) {
  }

  absl::Status Run() {
    EXPERTD_RETURN_IF_ERROR(loop_.Watch(own_.signals.get(), EPOLLIN, [this] { OnSignal(); }));
    EXPERTD_RETURN_IF_ERROR(
        loop_.Watch(children_.timer(), EPOLLIN, [this] { children_.KillOverdue(); }));
    EXPERTD_RETURN_IF_ERROR(loop_.Watch(children_.exits(), EPOLLIN, [this] { children_.Reap(); }));
    EXPERTD_RETURN_IF_ERROR(loop_.Watch(own_.drain_timer.get(), EPOLLIN, [this] { CheckDrain(); }));
    if (settings_.exit_with_parent) {
      EXPERTD_ASSIGN_OR_RETURN(parent_, OpenParent());
      EXPERTD_RETURN_IF_ERROR(loop_.Watch(parent_.get(), EPOLLIN, [this] {
        loop_.Forget(parent_.get());
        Stop("the parent has ended");
      }));
    }
    EXPERTD_RETURN_IF_ERROR(Accept(*own_.grpc_listener, grpc_front_));
    EXPERTD_RETURN_IF_ERROR(Accept(*own_.fd_listener, fd_front_));
    EXPERTD_RETURN_IF_ERROR(grpc_front_.Start());
    registry_.AdoptEngines();
    Resume();
    invocation_.on_start();
    if (own_.peers != nullptr) {
      own_.peers->Serve(registry_);
      Log(LogLevel::kInfo, "the peer service is at " + registry_.peer_address());
    }
    Log(LogLevel::kInfo, absl::StrCat("expertd " EXPERTD_VERSION " is listening at ", own_.socket));

    while (!stopping_ || !children_.empty()) loop_.RunOne();
    return absl::OkStatus();
  }

 private:
  template <class Front>
  absl::Status Accept(Listener& listener, Front& front) {
    return loop_.Watch(listener.fd(), EPOLLIN, [&listener, &front] {
      if (std::optional<Accepted> accepted = listener.Accept()) front.Adopt(*std::move(accepted));
    });
  }

  /// Restores what the last supervisor left in the state file, and records this one's ports.
  void Resume() {
    grpc_front_.ReportReloadError(invocation_.reload_error);
    own_.state_file->Update([this](StateFile::State& state) {
      state.peer_port = own_.peers == nullptr ? 0 : own_.peers->port();
      state.metrics_port = grpc_front_.metrics_port();
    });
    if (!own_.state_file->state().drained) return;
    registry_.Drain(true).IgnoreError();
    Log(LogLevel::kWarning, "the daemon is still drained; `expertctl drain --cancel` ends that");
  }

  void OnSignal() {
    signalfd_siginfo signal{};
    if (read(own_.signals.get(), &signal, sizeof signal) != sizeof signal) return;
    switch (signal.ssi_signo) {
      case SIGCHLD: return children_.Reap();
      case SIGINT: return Stop("got SIGINT");
      case SIGTERM: return drain_until_ ? Stop("got SIGTERM again") : Drain();
      default:
        if (stopping_) return;
        const StateFile::State state = own_.state_file->state();
        reload_.Begin({state.peer_port, state.metrics_port});
    }
  }

  void HandOver(const absl::StatusOr<Successor>& successor) {
    if (stopping_) return;
    const absl::Status status = successor.ok() ? CheckSuccessor(*successor) : successor.status();
    if (!status.ok()) {
      grpc_front_.ReportReloadError(status.message());
      Log(LogLevel::kError,
          absl::StrCat("refused to reload, and going on as before: ", status.message()),
          {{"event", "reload_refused"}});
      return;
    }
    // The checkpoint files are always complete, so exiting is all that a handover takes.
    Log(LogLevel::kInfo, "got SIGUSR2: leaving the engines to a new supervisor");
    FlushLog();
    _exit(kHandedOver);
  }

  /// Fails if the successor would start, but would lose a group or be unreachable for workers.
  absl::Status CheckSuccessor(const Successor& successor) const {
    const auto refuse = [](const auto&... words) {
      return absl::FailedPreconditionError(absl::StrCat(words...));
    };
    if (successor.socket != own_.socket) {
      return refuse("--socket would change from ", own_.socket, " to ", successor.socket,
                    ", which takes a restart");
    }
    if (registry_.Members().empty()) return absl::OkStatus();
    if (successor.protocol_version != kProtocolVersion) {
      return refuse(invocation_.command[0], " has protocol version ", successor.protocol_version,
                    ", and the engines that run have version ", kProtocolVersion,
                    "; drain the node first");
    }
    if (settings_.adopt_within == absl::ZeroDuration()) {
      return refuse("with --adopt-within 0 the engines that run would not wait for a successor");
    }
    if (std::error_code ignored;
        !std::filesystem::is_directory(own_.socket + ".engines", ignored)) {
      return refuse("the folder ", own_.socket,
                    ".engines is gone, so no successor would find the engines");
    }
    for (const v1::GroupStatus& group : registry_.Describe()) {
      if (successor.has_peers || std::ranges::all_of(group.nodes(), &v1::NodeStatus::local))
        continue;
      return refuse("group ", Quoted(group.name()), " spans nodes, and needs --peer-listen");
    }
    return absl::OkStatus();
  }

  void Drain() {
    drain_until_ = SteadyNow() + settings_.drain_grace;
    registry_.Drain(true, /*for_good=*/true).IgnoreError();
    grpc_front_.ReportStopping();
    CheckDrain();
    if (stopping_) return;
    Log(LogLevel::kInfo, absl::StrCat("got SIGTERM: groups that run have ",
                                      absl::FormatDuration(settings_.drain_grace), " to end"));
  }

  void CheckDrain() {
    if (registry_.Members().empty() || SteadyNow() >= drain_until_) Stop("got SIGTERM");
    // Arming or disarming the timer also clears its expiry, so no read is needed.
    const itimerspec next{.it_value =
                              absl::ToTimespec(stopping_ ? absl::ZeroDuration() : kCancelCheck)};
    timerfd_settime(own_.drain_timer.get(), 0, &next, nullptr);
  }

  void Stop(absl::string_view reason) {
    if (std::exchange(stopping_, true)) return;
    Log(LogLevel::kInfo, absl::StrCat("stopping: ", reason));
    grpc_front_.ReportStopping();
    registry_.Close();
    own_.state_file->Remove();
    for (std::unique_ptr<Listener>* listener : {&own_.fd_listener, &own_.grpc_listener}) {
      loop_.Forget((*listener)->fd());
      listener->reset();
    }
  }

  const Settings& settings_;
  const Invocation& invocation_;
  Resources own_;
  EventLoop& loop_;
  Fd parent_;
  Children children_;
  Registry registry_;
  GrpcFront grpc_front_;
  FdFront fd_front_;
  Reload reload_;
  std::optional<absl::Time> drain_until_;
  bool stopping_ = false;
};

}  // namespace

sigset_t BlockSignals() {
  // If the daemon's parent ignored SIGCHLD, engines would vanish without being reported.
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGUSR2}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

absl::Status RunSupervisor(const Settings& settings, const Invocation& invocation) {
  RaiseFileLimit();
  EXPERTD_ASSIGN_OR_RETURN(Resources resources, Resources::Acquire(settings));
  return Supervisor(settings, invocation, std::move(resources)).Run();
}

}  // namespace expertd
