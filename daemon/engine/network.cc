#include "daemon/engine/network.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/common/log.h"
#include "daemon/engine/reply.h"
#include "daemon/transport/common/gpu_memory.h"
#include "daemon/transport/kinds.h"

namespace expertd {
namespace {

constexpr absl::Duration kTransportFlushLimit = absl::Seconds(2);

TransportOptions OptionsOf(const wire::Open& request) {
  return {request.transport_options().begin(), request.transport_options().end()};
}

}  // namespace

void ProbeTransports(Backend& backend, const wire::Open& request, wire::Opened& opened) {
  const std::string& wanted = request.join().transport();
  for (const TransportKind& kind : TransportKinds()) {
    if (wanted == "auto" ? kind.preference == 0 : wanted != kind.name) continue;
    // A probe can take seconds, so skip transports that the placement rules out.
    const v1::Placement placement = request.join().placement();
    const bool may_serve =
        wanted == "auto" ? placement == v1::PLACEMENT_DAEMON : placement != v1::PLACEMENT_INLINE;
    if (kind.needs_daemon_placement && !may_serve) continue;
    const absl::StatusOr<std::string> found = kind.probe(backend, OptionsOf(request));
    v1::Probe& probe = *opened.add_probes();
    probe.set_transport(std::string(kind.name));
    probe.set_works(found.ok());
    probe.set_detail(found.ok() ? *found : std::string(found.status().message()));
  }
}

Network::Network(const Device& device, Link& link, const wire::Open& request,
                 const wire::Settle& terms, int window)
    : link_(link),
      kind_(terms.transport()),
      context_{.backend = device.backend(),
               .view = device.view(),
               .board = device.page().board(),
               .window_fd = window,
               .options = OptionsOf(request),
               .host = request.host(),
               .other_daemons = {terms.other_daemons().begin(), terms.other_daemons().end()},
               .warn = [](const std::string& warning) { Log(LogLevel::kWarning, warning); }} {
  context_.other_daemons.push_back(request.join().rendezvous());
}

absl::StatusOr<std::string> Network::Open(uint64_t epoch) {
  if (kind_.empty()) return std::string();
  const TransportKind* kind = FindTransport(kind_);
  if (kind == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("this build of expertd has no transport ", Quoted(kind_)));
  }
  if (kind->needs_daemon_placement) {
    EXPERTD_ASSIGN_OR_RETURN(const std::string warning,
                             VisibilityWithoutHost(context_.backend.nic_access(), context_.view));
    if (!warning.empty()) context_.warn(absl::StrCat(kind_, ": ", warning));
  }
  context_.on_link_error = [&link = link_, epoch](int peer, const absl::Status& status) {
    wire::Reply news;
    news.mutable_link_error()->set_epoch(epoch);
    news.mutable_link_error()->set_peer(peer);
    news.mutable_link_error()->set_message(std::string(status.message()));
    SendReply(link, 0, absl::OkStatus(), std::move(news));
  };
  EXPERTD_ASSIGN_OR_RETURN(transport_, kind->open(context_));
  return transport_->endpoint_address();
}

absl::Status Network::Connect(const wire::Connect& request) {
  if (transport_ == nullptr) return absl::OkStatus();
  const std::vector<std::string> endpoint_addresses(request.endpoint_addresses().begin(),
                                                    request.endpoint_addresses().end());
  EXPERTD_RETURN_IF_ERROR(transport_->Connect(
      endpoint_addresses, SteadyNow() + absl::Milliseconds(request.patience_ms())));
  connected_ = true;
  const absl::MutexLock lock(&mutex_);
  counted_ = transport_.get();
  return absl::OkStatus();
}

void Network::Close() {
  if (std::exchange(connected_, false)) {
    const absl::Status flushed = transport_->Flush(SteadyNow() + kTransportFlushLimit);
    if (!flushed.ok()) Log(LogLevel::kWarning, flushed.message());
  }
  std::vector<LinkCounters> last = counters();
  {
    const absl::MutexLock lock(&mutex_);
    counted_ = nullptr;
    earlier_ = std::move(last);
  }
  transport_.reset();
}

std::vector<LinkCounters> Network::counters() const {
  const absl::MutexLock lock(&mutex_);
  if (counted_ == nullptr) return earlier_;
  std::vector<LinkCounters> sums = counted_->counters();
  for (size_t peer = 0; peer < std::min(sums.size(), earlier_.size()); ++peer) {
    sums[peer].put_bytes += earlier_[peer].put_bytes;
    sums[peer].puts += earlier_[peer].puts;
    sums[peer].signals += earlier_[peer].signals;
  }
  return sums;
}

}  // namespace expertd
