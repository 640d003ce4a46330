#include "daemon/transport/raw_bandwidth.h"

#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/transport/common/endpoint_address.h"
#include "daemon/transport/fabric/fabric.h"
#include "daemon/transport/proxy/proxy.h"
#include "daemon/transport/verbs/verbs.h"

namespace expertd {
namespace {

constexpr uint32_t kWriteBytes = proxy::kMaxWriteBytes;
/// The buffer for each direction. Like a prefill batch, it is too large for a core's caches.
constexpr uint64_t kBufferBytes = 16 * uint64_t{kWriteBytes};

/// The time that all links take for `bytes` each, side by side.
absl::StatusOr<absl::Duration> Time(std::span<std::unique_ptr<RawLink>> links, uint64_t bytes) {
  const absl::Time start = SteadyNow();
  std::vector<absl::Status> results(links.size());
  {
    std::vector<std::jthread> threads;
    for (size_t index = 0; index < links.size(); ++index) {
      threads.emplace_back([&, index] {
        results[index] = links[index]->Measure(bytes, start + absl::Minutes(1)).status();
      });
    }
  }
  for (const absl::Status& result : results) EXPERTD_RETURN_IF_ERROR(result);
  return SteadyNow() - start;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RawLink>> RawLink::Open(std::string_view transport,
                                                       const TransportOptions& options,
                                                       const std::string& host, int side,
                                                       Backend* backend) {
  if (transport != "fabric" && transport != "verbs") {
    return absl::InvalidArgumentError(absl::StrCat(
        "only fabric and verbs have a raw bandwidth, not ", absl::CEscape(std::string(transport))));
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto cpu, Backend::Open(BackendKind::kCpu));
  const auto board = std::make_unique<Board>();
  const View view{
      .layout = {.ranks = 2}, .rank = side, .ranks_before = side, .ranks_behind = 1 - side};
  const TransportContext context{
      backend != nullptr ? *backend : *cpu, view, *board, -1, options, host};
  std::unique_ptr<RawLink> link(new RawLink);
  link->peer_ = 1 - side;
  link->buffer_.resize(2 * kBufferBytes);
  EXPERTD_ASSIGN_OR_RETURN(
      link->nics_, (transport == "fabric" ? fabric::OpenNics : verbs::OpenNics)(context, 1));
  const auto binding = context.backend.BindThread();
  for (const auto& nic : link->nics_) EXPERTD_RETURN_IF_ERROR(nic->RegisterMail(link->buffer_));
  return link;
}

std::string RawLink::endpoint_address() const {
  AddressWriter writer;
  writer.Put<uint8_t>(nics_.size());
  for (const auto& nic : nics_) writer.PutText(nic->endpoint_address());
  return writer.endpoint_address();
}

absl::Status RawLink::Connect(std::string_view endpoint_address) {
  AddressReader reader(endpoint_address);
  nics_.resize(std::clamp<size_t>(reader.Take<uint8_t>(), 1, nics_.size()));
  for (const auto& nic : nics_) EXPERTD_RETURN_IF_ERROR(nic->Connect(peer_, reader.TakeText()));
  return absl::OkStatus();
}

absl::StatusOr<double> RawLink::Measure(uint64_t bytes, absl::Time deadline) {
  const uint64_t writes = CeilDiv<uint64_t>(bytes, kWriteBytes);
  const absl::Time start = SteadyNow();
  const auto sending = [&](const auto& nic) { return nic->channel(0).sending(peer_); };
  proxy::Events events;
  for (uint64_t sent = 0;
       sent < writes || arrived_ < writes || std::ranges::any_of(nics_, sending);) {
    const uint64_t from = sent * kWriteBytes % kBufferBytes;
    const proxy::Write write{proxy::kMail, proxy::kMail, kWriteBytes, 0, from, kBufferBytes + from};
    proxy::Channel& next = nics_[sent % nics_.size()]->channel(0);
    const size_t posted = sent < writes ? next.Post(peer_, {&write, 1}) : 0;
    sent += posted;
    const uint64_t before = arrived_;
    for (const auto& nic : nics_) {
      events.tags.clear();
      nic->channel(0).Poll(events);
      arrived_ += events.tags.size();
      if (!events.failures.empty()) {
        return absl::UnavailableError(absl::StrCat(nic->name(), ": ", events.failures[0].cause));
      }
    }
    if (SteadyNow() > deadline) {
      return absl::DeadlineExceededError(proxy::NamesOf(nics_) + ": the other end is silent");
    }
    if (posted == 0 && arrived_ == before) std::this_thread::yield();
  }
  arrived_ -= writes;
  return static_cast<double>(writes * kWriteBytes) / absl::ToDoubleSeconds(SteadyNow() - start);
}

absl::StatusOr<double> MeasureRawBandwidth(std::string_view transport,
                                           const TransportOptions& options, int pairs) {
  std::vector<std::unique_ptr<RawLink>> links(2 * static_cast<size_t>(Max(pairs, 1)));
  for (size_t index = 0; index < links.size(); ++index) {
    EXPERTD_ASSIGN_OR_RETURN(links[index],
                             RawLink::Open(transport, options, "127.0.0.1", index % 2));
  }
  for (size_t index = 0; index < links.size(); ++index) {
    EXPERTD_RETURN_IF_ERROR(links[index]->Connect(links[index ^ 1]->endpoint_address()));
  }
  EXPERTD_RETURN_IF_ERROR(Time(links, kWriteBytes).status());
  for (uint64_t bytes = 2 * kWriteBytes;; bytes *= 2) {
    EXPERTD_ASSIGN_OR_RETURN(const absl::Duration took, Time(links, bytes));
    if (took < absl::Milliseconds(400)) continue;
    return static_cast<double>(bytes * links.size()) / absl::ToDoubleSeconds(took);
  }
}

}  // namespace expertd
