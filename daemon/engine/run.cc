#include "daemon/engine/run.h"

#include <sys/prctl.h>

#include <csignal>

#include "daemon/engine/device.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/reply.h"
#include "daemon/link.h"

namespace expertd {
namespace {

/// Signals for the daemon's whole process group are the supervisor's to act on: an engine that died
/// of one could leave a kernel running, which faults the other clients of an MPS server.
void IgnoreGroupSignals() {
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) std::signal(number, SIG_IGN);
}

/// Answers `open`, and returns null if that failed.
std::unique_ptr<Device> Open(Link& link, const wire::Request& request, int board) {
  auto device = Device::Open(request.open(), board);
  absl::StatusOr<Fd> window = device.ok() ? (*device)->CreateWindow() : device.status();
  if (!window.ok()) {
    SendReply(link, request.id(), window.status());
    return nullptr;
  }
  wire::Reply reply;
  wire::Opened& opened = *reply.mutable_opened();
  opened.set_device((*device)->backend().device());
  opened.set_device_name((*device)->backend().name());
  opened.set_sms((*device)->sms());
  const int fd = window->get();
  SendReply(link, request.id(), absl::OkStatus(), std::move(reply), {&fd, 1});
  return *std::move(device);
}

absl::Status Serve(Link& link) {
  wire::Request request;
  EXPERTD_ASSIGN_OR_RETURN(std::vector<Fd> fds, link.Receive(request));
  if (!request.has_open() || fds.size() != 1) return absl::InternalError("expected `open`");
  const std::unique_ptr<Device> device = Open(link, request, fds[0].get());

  // After an error the supervisor closes the link. Ending before that would look like a crash.
  EXPERTD_ASSIGN_OR_RETURN(fds, link.Receive(request));
  if (device == nullptr || !request.has_map()) return absl::InternalError("expected `map`");
  Engine engine(*device, link);
  absl::Status started = device->MapWindows(fds);
  if (started.ok()) started = engine.Start();
  SendReply(link, request.id(), started);
  if (!started.ok()) return link.Receive(request).status();

  for (;;) {
    fds.clear();
    EXPERTD_ASSIGN_OR_RETURN(fds, link.Receive(request));
    engine.Handle(request, std::move(fds));
  }
}

}  // namespace

absl::Status RunEngine(Fd socket) {
  IgnoreGroupSignals();
  prctl(PR_SET_NAME, "expertd-engine");
  Link link(std::move(socket));
  const absl::Status status = Serve(link);
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

}  // namespace expertd
