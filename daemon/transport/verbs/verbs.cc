#include "daemon/transport/verbs/verbs.h"

#include <deque>

#include "absl/strings/str_join.h"
#include "daemon/transport/common/endpoint_address.h"
#include "daemon/transport/common/options.h"
#include "daemon/transport/proxy/proxy.h"
#include "daemon/transport/verbs/queue_pair.h"
#include "daemon/transport/verbs/queues.h"
#include "daemon/transport/verbs/registration.h"

namespace expertd::verbs {
namespace {

class VerbsNic final : public proxy::Nic {
 public:
  VerbsNic(Adapter adapter, const TransportContext& context)
      : adapter_(std::move(adapter)),
        view_(context.view),
        timeout_exponent_(TimeoutExponent(adapter_.route, context.board)) {}

  absl::Status Open(int channels) {
    for (int index = 0; index < channels; ++index) {
      EXPERTD_RETURN_IF_ERROR(
          queues_.emplace_back(adapter_, local_, view_.rank, view_.ranks()).Open());
    }
    for (int peer = 0; peer < view_.ranks(); ++peer) {
      if (!view_.is_local(peer)) EXPERTD_RETURN_IF_ERROR(queues_[peer % channels].AddPair(peer));
    }
    return absl::OkStatus();
  }

  std::string name() const override { return adapter_.route.name(); }
  std::string device() const override { return adapter_.route.port.device; }
  bool is_rdma() const override { return true; }
  proxy::Channel& channel(int index) override { return queues_[index]; }

  absl::StatusOr<std::string> RegisterWindow(Backend& backend, std::byte* window, uint64_t begin,
                                             uint64_t end) override {
    // Relaxed ordering is safe, since nobody reads payload before a later completion.
    EXPERTD_ASSIGN_OR_RETURN(
        const Registration registration,
        Registration::OfWindow(adapter_, backend, window, begin, end, IBV_ACCESS_RELAXED_ORDERING));
    Keep(proxy::kWindow, window, registration);
    return registration.means;
  }

  absl::Status RegisterMail(std::span<std::byte> mail) override {
    EXPERTD_ASSIGN_OR_RETURN(const Registration registration, Registration::OfHost(adapter_, mail));
    Keep(proxy::kMail, mail.data(), registration);
    return absl::OkStatus();
  }

  std::string endpoint_address() const override {
    AddressWriter writer;
    writer.Put(address_).Put(remote_);
    for (int peer = 0; peer < view_.ranks(); ++peer) {
      writer.Put(queues_[peer % queues_.size()].numbers(peer));
    }
    return writer.endpoint_address();
  }

  absl::Status Connect(int peer, std::string_view endpoint_address) override {
    AddressReader reader(endpoint_address);
    const auto address = reader.Take<Address>();
    const auto keys = reader.Take<Keys>();
    PairNumbers numbers{};
    for (int rank = 0; rank <= view_.rank; ++rank) numbers = reader.Take<PairNumbers>();
    if (numbers.reliable == 0) {
      return absl::FailedPreconditionError("it has no queue pair for this rank");
    }
    return queues_[peer % queues_.size()].Connect(peer, address_, address, numbers, keys,
                                                  timeout_exponent_);
  }

 private:
  void Keep(proxy::Area area, std::byte* base, const Registration& registration) {
    regions_[area] = registration.region;
    local_.base[area] = remote_.base[area] = reinterpret_cast<uint64_t>(base);
    local_.key[area] = registration.region->lkey;
    remote_.key[area] = registration.region->rkey;
  }

  const Adapter adapter_;
  const View view_;
  const uint8_t timeout_exponent_;
  const Address address_ = Address::Of(adapter_.route);
  Owned<ibv_mr> regions_[proxy::kAreas];
  Keys local_{};
  Keys remote_{};
  std::deque<Queues> queues_;
};

absl::StatusOr<int> PairsOfNic(const TransportOptions& options) {
  return NumberOption(options, "verbs-queue-pairs", 1, 1, kMaxStripes);
}

absl::Status Check(const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(PairsOfNic(options).status());
  EXPERTD_RETURN_IF_ERROR(proxy::Settings::From(options, "verbs").status());
  return CheckRouteOptions(options);
}

absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(Check(options));
  EXPERTD_ASSIGN_OR_RETURN(
      const auto adapters,
      Adapter::Open(options, Whereabouts::Of(backend.nic_access().pci_address)));
  return absl::StrJoin(adapters, " and ",
                       [](std::string* text, const Adapter& one) { *text += one.route.name(); });
}

absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context) {
  EXPERTD_ASSIGN_OR_RETURN(const auto settings, proxy::Settings::From(context.options, "verbs"));
  EXPERTD_ASSIGN_OR_RETURN(auto nics, OpenNics(context, settings.threads));
  return proxy::Open(context, settings, std::move(nics));
}

}  // namespace

absl::StatusOr<proxy::Nics> OpenNics(const TransportContext& context, int channels) {
  EXPERTD_ASSIGN_OR_RETURN(const size_t pairs, PairsOfNic(context.options));
  EXPERTD_ASSIGN_OR_RETURN(const auto adapters,
                           Adapter::Open(context.options, proxy::WhereaboutsOf(context)));
  proxy::Nics nics;
  while (nics.size() < Min<size_t>(pairs * adapters.size(), kMaxStripes)) {
    auto nic = std::make_unique<VerbsNic>(adapters[nics.size() % adapters.size()], context);
    EXPERTD_RETURN_IF_ERROR(nic->Open(channels));
    nics.push_back(std::move(nic));
  }
  return nics;
}

TransportKind Kind() {
  auto options = RouteOptions();
  options.insert(options.end(),
                 {{"verbs-queue-pairs", "Queue pairs for each peer on each NIC, 1 (default) to 8"},
                  {"verbs-memory", proxy::kMemoryHelp},
                  {"verbs-threads", proxy::kThreadsHelp}});
  return {.name = "verbs",
          .preference = 20,
          .needs_daemon_placement = false,
          .options = std::move(options),
          .check = Check,
          .probe = Probe,
          .open = Open};
}

}  // namespace expertd::verbs
