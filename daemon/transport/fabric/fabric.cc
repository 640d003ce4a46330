#include "daemon/transport/fabric/fabric.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "daemon/transport/card.h"
#include "daemon/transport/fabric/endpoint.h"
#include "daemon/transport/options.h"
#include "daemon/transport/proxy/proxy.h"

namespace expertd::fabric {
namespace {

class FabricNic final : public proxy::Nic {
 public:
  FabricNic(Provider provider, int rank, bool tags_by_message,
            std::vector<std::unique_ptr<Endpoint>> endpoints)
      : provider_(std::move(provider)),
        rank_(rank),
        dialect_(absl::StrCat(provider_.info->fabric_attr->prov_name,
                              tags_by_message ? " with tags by message" : "")),
        endpoints_(std::move(endpoints)) {}

  std::string name() const override { return provider_.name(); }
  std::string device() const override { return provider_.device(); }
  bool connects_on_demand() const override { return true; }
  proxy::Channel& channel(int index) override { return *endpoints_[index]; }

  absl::StatusOr<std::string> RegisterWindow(Backend& backend, std::byte* window, uint64_t begin,
                                             uint64_t end) override {
    const int gpu = backend.nic_access().gpu;
    if (gpu >= 0 && (provider_.info->caps & FI_HMEM) == 0) {
      return absl::FailedPreconditionError("the provider cannot reach GPU memory");
    }
    for (const auto& endpoint : endpoints_) {
      EXPERTD_RETURN_IF_ERROR(endpoint->Register(proxy::kWindow, window, begin, end, gpu));
    }
    return gpu >= 0 ? "GPU memory by FI_HMEM" : "host memory";
  }

  absl::Status RegisterMail(std::span<std::byte> mail) override {
    for (const auto& endpoint : endpoints_) {
      EXPERTD_RETURN_IF_ERROR(endpoint->Register(proxy::kMail, mail.data(), 0, mail.size(), -1));
    }
    return absl::OkStatus();
  }

  std::string card() const override {
    CardWriter writer;
    writer.PutText(dialect_).Put<uint8_t>(endpoints_.size());
    for (const auto& endpoint : endpoints_) writer.PutText(endpoint->card());
    return writer.card();
  }

  absl::Status Connect(int peer, std::string_view card) override {
    CardReader reader(card);
    if (const std::string dialect(reader.TakeText()); dialect != dialect_) {
      return absl::FailedPreconditionError(absl::StrCat(
          "it uses the provider ", absl::CEscape(dialect), ", and this rank ", dialect_,
          "; give both daemons the same --fabric-provider and --fabric-tags"));
    }
    const int count = Max<int>(reader.Take<uint8_t>(), 1);
    for (int skipped = 0; skipped < rank_ % count; ++skipped) reader.TakeText();
    return endpoints_[peer % endpoints_.size()]->Connect(peer, reader.TakeText());
  }

 private:
  const Provider provider_;
  const int rank_;
  /// What both ends must have in common.
  const std::string dialect_;
  const std::vector<std::unique_ptr<Endpoint>> endpoints_;
};

absl::StatusOr<std::string> Tags(const TransportOptions& options) {
  return ChoiceOption(options, "fabric-tags", {"auto", "data", "message"});
}

absl::StatusOr<bool> TagsByMessage(const TransportOptions& options, const Provider& provider) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string tags, Tags(options));
  // CXI's completion data is for messages, and for writes only on request in new releases.
  const bool has_data = provider.info->domain_attr->cq_data_size >= sizeof(uint32_t) &&
                        std::string_view(provider.info->fabric_attr->prov_name) != "cxi";
  return tags == "auto" ? !has_data : tags == "message";
}

absl::Status Check(const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(proxy::Settings::From(options, "fabric").status());
  return Tags(options).status();
}

absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(Check(options));
  EXPERTD_ASSIGN_OR_RETURN(const Provider provider,
                           Provider::Choose(options, backend.nic_access(), "", 0));
  return absl::StrCat("libfabric's provider ", provider.info->fabric_attr->prov_name);
}

absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context) {
  EXPERTD_ASSIGN_OR_RETURN(const auto settings, proxy::Settings::From(context.options, "fabric"));
  EXPERTD_ASSIGN_OR_RETURN(auto nic, OpenNic(context, settings.threads));
  return proxy::Open(context, settings, std::move(nic));
}

}  // namespace

absl::StatusOr<std::unique_ptr<proxy::Nic>> OpenNic(const TransportContext& context, int channels) {
  const View& view = context.view;
  EXPERTD_ASSIGN_OR_RETURN(
      const Provider provider,
      Provider::Choose(context.options, context.backend.nic_access(), context.host,
                       view.rank - view.first_local(), context.other_daemons));
  EXPERTD_ASSIGN_OR_RETURN(const bool by_message, TagsByMessage(context.options, provider));
  std::vector<std::unique_ptr<Endpoint>> endpoints(channels);
  for (auto& endpoint : endpoints) {
    EXPERTD_ASSIGN_OR_RETURN(endpoint, Endpoint::Open(provider, view.ranks(), by_message));
  }
  return std::make_unique<FabricNic>(provider, view.rank, by_message, std::move(endpoints));
}

TransportKind Kind() {
  return {.name = "fabric",
          .preference = 10,
          .needs_daemon_placement = false,
          .options =
              {{"fabric-provider", "libfabric's provider (default: efa or cxi, else tcp)"},
               {"fabric-domain",
                "The NIC or interface, as fi_info names it (default: the one nearest the GPU; "
                "for tcp, the one with the daemon's address)"},
               {"fabric-tags",
                "How a peer learns of a write: data (completion data), message or auto (default)"},
               {"fabric-memory", proxy::kMemoryHelp},
               {"fabric-threads", proxy::kThreadsHelp}},
          .check = Check,
          .probe = Probe,
          .open = Open};
}

}  // namespace expertd::fabric
