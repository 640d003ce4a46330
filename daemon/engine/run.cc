#include "daemon/engine/run.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <csignal>

#include "base/clock.h"
#include "daemon/common/link.h"
#include "daemon/common/log.h"
#include "daemon/engine/device.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/network.h"
#include "daemon/engine/options.h"
#include "daemon/engine/record_copier.h"
#include "daemon/engine/reply.h"
#include "proto/lifeline.h"

namespace expertd {
namespace {

/// Signals to the daemon's whole process group are for the supervisor. An engine that a signal
/// killed could leave a kernel running, which faults the other clients of an MPS server.
void IgnoreGroupSignals() {
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR2}) std::signal(number, SIG_IGN);
}

/// An engine's life, from its first request to the end of its last supervisor.
class Life {
 public:
  explicit Life(Fd socket) : link_(std::move(socket)) {}

  absl::Status Run() {
    EXPERTD_RETURN_IF_ERROR(Expect(wire::Request::kOpen, &Life::Open));
    EXPERTD_RETURN_IF_ERROR(Expect(wire::Request::kSettle, &Life::Settle));
    EXPERTD_RETURN_IF_ERROR(Expect(wire::Request::kMap, &Life::Map));
    for (;;) {
      wire::Request request;
      absl::StatusOr<std::vector<Fd>> fds = link_.Receive(request);
      if (!fds.ok()) {
        if (!AwaitSuccessor()) return fds.status();
      } else if (request.has_adopt()) {
        HandOver(request.id());
      } else if (request.has_map()) {
        SendReply(link_, request.id(), MapWindows(request.map(), *std::move(fds)));
      } else {
        engine_->Handle(request, *std::move(fds));
      }
    }
  }

 private:
  struct Step {
    wire::Request request;
    std::vector<Fd> fds;
    wire::Reply reply;
    Fd result;
  };

  absl::Status Expect(wire::Request::KindCase kind, absl::Status (Life::*handle)(Step&)) {
    Step step;
    EXPERTD_ASSIGN_OR_RETURN(step.fds, link_.Receive(step.request));
    if (step.request.kind_case() != kind) return absl::InternalError("a request is out of order");
    absl::Status status = (this->*handle)(step);
    const int fd = step.result.get();
    SendReply(link_, step.request.id(), status, std::move(step.reply),
              {&fd, step.result.valid() ? size_t{1} : 0});
    // After an error the supervisor closes the link. Ending before that would look like a crash.
    while (!status.ok()) EXPERTD_RETURN_IF_ERROR(link_.Receive(step.request).status());
    return status;
  }

  absl::Status Open(Step& step) {
    open_ = step.request.open();
    AddToLog({{"group", open_.join().group()}, {"rank", open_.join().rank()}});
    board_ = std::move(step.fds.at(0));
    member_file_ = std::move(step.fds.at(1));
    if (step.fds.size() > 2) adoption_socket_ = std::move(step.fds[2]);
    HoldLifeline(board_.get(), Lifeline::kEngine);
    EXPERTD_ASSIGN_OR_RETURN(device_, Device::Open(open_, board_.get()));
    wire::Opened& opened = *step.reply.mutable_opened();
    opened.set_device(device_->backend().device());
    opened.set_device_name(device_->backend().name());
    opened.set_sms(device_->sms());
    opened.set_time_sliced(device_->backend().is_time_sliced());
    if (open_.probe()) ProbeTransports(device_->backend(), open_, opened);
    return absl::OkStatus();
  }

  absl::Status Settle(Step& step) {
    terms_ = step.request.settle();
    EXPERTD_RETURN_IF_ERROR(device_->Settle(terms_));
    if (!terms_.create()) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(step.result, device_->CreateWindow());
    return absl::OkStatus();
  }

  absl::Status MapWindows(const wire::Windows& windows, std::vector<Fd> fds) {
    group_file_ = std::move(fds.at(0));
    fds.erase(fds.begin());
    EXPERTD_RETURN_IF_ERROR(device_->MapWindows(windows, fds));
    window_ids_ = windows;
    windows_ = std::move(fds);
    return absl::OkStatus();
  }

  absl::Status Map(Step& step) {
    EXPERTD_RETURN_IF_ERROR(MapWindows(step.request.map(), std::move(step.fds)));
    const View& view = device_->view();
    const int before = view.rank - view.first_local();
    const auto ids = window_ids_.ids().begin();
    const Fd& own = windows_.at(before - std::count(ids, ids + before, 0));
    own_window_ = Fd(fcntl(own.get(), F_DUPFD_CLOEXEC, 0));
    if (!own_window_.valid()) return absl::ErrnoToStatus(errno, "cannot keep the rank's window");
    network_.emplace(*device_, link_, open_, terms_, own_window_.get());
    EXPERTD_ASSIGN_OR_RETURN(copier_,
                             RecordCopier::Start(device_->backend(), view, device_->page().board(),
                                                 EngineOptions::Inherited().record,
                                                 [this] { return network_->counters(); }));
    return engine_.emplace(*device_, *network_, link_).Start();
  }

  /// After the link has closed, waits for a new supervisor. Returns whether one has connected.
  bool AwaitSuccessor() {
    // If this send succeeds, the supervisor lives and has closed its side to end the engine.
    if (!adoption_socket_.valid() || engine_->broken() || link_.Send(wire::Reply()).ok())
      return false;
    Log(LogLevel::kWarning, "the supervisor is gone; waiting for a new one");
    const absl::Time deadline = SteadyNow() + absl::Milliseconds(open_.adopt_within_ms());
    while (SteadyNow() < deadline && !engine_->broken()) {
      pollfd adoption_socket{.fd = adoption_socket_.get(), .events = POLLIN};
      if (poll(&adoption_socket, 1, /*timeout=*/100) != 1) continue;
      const Fd socket(accept4(adoption_socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (socket.valid() && link_.Replace(socket.get())) return true;
    }
    Log(LogLevel::kError, "no supervisor has come; ending");
    return false;
  }

  void HandOver(uint64_t id) {
    std::vector<int> fds = {board_.get(), member_file_.get(), group_file_.get()};
    for (const Fd& window : windows_) fds.push_back(window.get());
    wire::Reply reply;
    reply.set_pid(getpid());
    *reply.mutable_windows() = window_ids_;
    SendReply(link_, id, absl::OkStatus(), std::move(reply), fds);
  }

  Link link_;
  wire::Open open_;
  wire::Settle terms_;
  /// The listening socket to which a new supervisor connects.
  Fd adoption_socket_;
  Fd board_;
  Fd member_file_;
  Fd group_file_;
  wire::Windows window_ids_;
  std::vector<Fd> windows_;
  /// A duplicate for the transport, since `windows_` is replaced in each epoch.
  Fd own_window_;
  std::unique_ptr<Device> device_;
  std::optional<Network> network_;
  std::unique_ptr<RecordCopier> copier_;
  std::optional<Engine> engine_;
};

}  // namespace

absl::Status RunEngine(Fd socket) {
  IgnoreGroupSignals();
  prctl(PR_SET_NAME, "expertd-engine");
  const absl::Status status = Life(std::move(socket)).Run();
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

}  // namespace expertd
