#include "daemon/transport/verbs/verbs.h"

#include <deque>

#include "daemon/transport/card.h"
#include "daemon/transport/proxy/proxy.h"
#include "daemon/transport/topology.h"
#include "daemon/transport/verbs/queue_pair.h"
#include "daemon/transport/verbs/queues.h"
#include "daemon/transport/verbs/registration.h"

namespace expertd::verbs {
namespace {

class VerbsNic final : public proxy::Nic {
 public:
  VerbsNic(Adapter adapter, const View& view) : adapter_(std::move(adapter)), view_(view) {}

  absl::Status Open(int channels) {
    for (int index = 0; index < channels; ++index) {
      EXPERTD_RETURN_IF_ERROR(queues_.emplace_back(adapter_, local_, view_.ranks()).Open());
    }
    for (int peer = 0; peer < view_.ranks(); ++peer) {
      if (!view_.is_local(peer)) EXPERTD_RETURN_IF_ERROR(queues_[peer % channels].AddPair(peer));
    }
    return absl::OkStatus();
  }

  std::string name() const override { return adapter_.route.name(); }
  std::string device() const override { return adapter_.route.port.device; }
  bool connects_on_demand() const override { return false; }
  proxy::Channel& channel(int index) override { return queues_[index]; }

  absl::StatusOr<std::string> RegisterWindow(Backend& backend, std::byte* window, uint64_t begin,
                                             uint64_t end) override {
    // Nobody reads payload before its completion, so PCIe may carry it in any order.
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

  std::string card() const override {
    CardWriter writer;
    writer.Put(address_).Put(remote_);
    for (int peer = 0; peer < view_.ranks(); ++peer) {
      const ibv_qp* pair = queues_[peer % queues_.size()].pair(peer);
      writer.Put<uint32_t>(pair != nullptr ? pair->qp_num : 0);
    }
    return writer.card();
  }

  absl::Status Connect(int peer, std::string_view card) override {
    CardReader reader(card);
    const auto address = reader.Take<Address>();
    Queues& queues = queues_[peer % queues_.size()];
    queues.SetKeys(peer, reader.Take<Keys>());
    uint32_t number = 0;
    for (int rank = 0; rank <= view_.rank; ++rank) number = reader.Take<uint32_t>();
    if (number == 0) return absl::FailedPreconditionError("it has no queue pair for this rank");
    return verbs::Connect(adapter_, queues.pair(peer), address_, address, number);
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
  const Address address_ = Address::Of(adapter_.route);
  Owned<ibv_mr> regions_[proxy::kAreas];
  Keys local_{};
  Keys remote_{};
  std::deque<Queues> queues_;
};

absl::Status Check(const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(proxy::Settings::From(options, "verbs").status());
  return CheckRouteOptions(options);
}

absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(Check(options));
  EXPERTD_ASSIGN_OR_RETURN(const Adapter adapter,
                           Adapter::Open(options, {PciDevice(backend.nic_access().pci_address)}));
  return adapter.route.name();
}

absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context) {
  EXPERTD_ASSIGN_OR_RETURN(const auto settings, proxy::Settings::From(context.options, "verbs"));
  EXPERTD_ASSIGN_OR_RETURN(auto nic, OpenNic(context, settings.threads));
  return proxy::Open(context, settings, std::move(nic));
}

}  // namespace

absl::StatusOr<std::unique_ptr<proxy::Nic>> OpenNic(const TransportContext& context, int channels) {
  const View& view = context.view;
  const Whereabouts whereabouts{PciDevice(context.backend.nic_access().pci_address), context.host,
                                view.rank - view.first_local()};
  EXPERTD_ASSIGN_OR_RETURN(Adapter adapter, Adapter::Open(context.options, whereabouts));
  auto nic = std::make_unique<VerbsNic>(std::move(adapter), view);
  EXPERTD_RETURN_IF_ERROR(nic->Open(channels));
  return nic;
}

TransportKind Kind() {
  auto options = RouteOptions();
  options.insert(options.end(),
                 {{"verbs-memory", proxy::kMemoryHelp}, {"verbs-threads", proxy::kThreadsHelp}});
  return {.name = "verbs",
          .preference = 20,
          .needs_daemon_placement = false,
          .options = std::move(options),
          .check = Check,
          .probe = Probe,
          .open = Open};
}

}  // namespace expertd::verbs
