#include "daemon/transport/fabric/fabric.h"

#include <cstdlib>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "daemon/transport/common/endpoint_address.h"
#include "daemon/transport/common/gpu_memory.h"
#include "daemon/transport/common/options.h"
#include "daemon/transport/fabric/endpoint.h"
#include "daemon/transport/fabric/later.h"
#include "daemon/transport/proxy/proxy.h"

namespace expertd::fabric {
namespace {

class FabricNic final : public proxy::Nic {
 public:
  FabricNic(Provider provider, int rank, bool tags_by_message,
            std::vector<std::unique_ptr<Endpoint>> endpoints)
      : provider_(std::move(provider)),
        rank_(rank),
        dialect_(
            absl::StrCat(provider_.protocol(), tags_by_message ? " with tags by message" : "")),
        endpoints_(std::move(endpoints)) {}

  std::string name() const override { return provider_.name(); }
  std::string device() const override { return provider_.device(); }
  bool is_rdma() const override { return !provider_.uses_sockets(); }
  proxy::Channel& channel(int index) override { return *endpoints_[index]; }

  absl::StatusOr<std::string> RegisterWindow(Backend& backend, std::byte* window, uint64_t begin,
                                             uint64_t end) override {
    const int gpu = backend.nic_access().gpu;
    const Endpoint::Memory by_address{window, begin, end, gpu};
    if (gpu < 0) {
      EXPERTD_RETURN_IF_ERROR(Register(proxy::kWindow, by_address));
      return "host memory";
    }
    EXPERTD_RETURN_IF_ERROR(endpoints_[0]->gpu_refusal());
    const absl::Status dma_buf = RegisterDmaBuf(backend, by_address);
    if (dma_buf.ok()) return "GPU memory by dma-buf";
    const std::string why_not = absl::StrCat("dma-buf: ", dma_buf.message());
    const absl::Status plain = Register(proxy::kWindow, by_address);
    if (plain.ok()) return "GPU memory by its address (" + why_not + ")";
    return absl::FailedPreconditionError(absl::StrCat(why_not, "; address: ", plain.message()));
  }

  absl::Status RegisterMail(std::span<std::byte> mail) override {
    return Register(proxy::kMail, {mail.data(), 0, mail.size()});
  }

  std::string endpoint_address() const override {
    AddressWriter writer;
    writer.PutText(dialect_).Put<uint8_t>(endpoints_.size());
    for (const auto& endpoint : endpoints_) writer.PutText(endpoint->endpoint_address());
    return writer.endpoint_address();
  }

  absl::Status Connect(int peer, std::string_view endpoint_address) override {
    AddressReader reader(endpoint_address);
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
  absl::Status Register(proxy::Area area, const Endpoint::Memory& memory) {
    for (const auto& endpoint : endpoints_)
      EXPERTD_RETURN_IF_ERROR(endpoint->Register(area, memory));
    return absl::OkStatus();
  }

  absl::Status RegisterDmaBuf(Backend& backend, Endpoint::Memory memory) {
    if (provider_.library->version() < kInterface) {
      return absl::UnimplementedError("libfabric is older than 1.20");
    }
    EXPERTD_ASSIGN_OR_RETURN(Fd buffer, ExportWindow(backend, memory.base, memory.end));
    memory.dma_buf = buffer.get();
    dma_buf_ = std::move(buffer);
    return Register(proxy::kWindow, memory);
  }

  const Provider provider_;
  const int rank_;
  /// The wire protocol and the way of sending tags, on which both ends must agree.
  const std::string dialect_;
  /// Kept open, since libfabric does not say when it is done with the descriptor.
  Fd dma_buf_;
  const std::vector<std::unique_ptr<Endpoint>> endpoints_;
};

absl::StatusOr<std::string> Tags(const TransportOptions& options) {
  return ChoiceOption(options, "fabric-tags", {"auto", "data", "message"});
}

bool WritesHaveData(const Provider& provider) {
  bool enabled = false;
  const char* setting = std::getenv("FI_CXI_ENABLE_WRITEDATA");
  if (setting != nullptr && !absl::SimpleAtob(setting, &enabled)) enabled = false;
  return !provider.is("cxi") || (enabled && provider.library->version() >= kCxiWriteDataRelease);
}

absl::StatusOr<bool> TagsByMessage(const TransportOptions& options, const Provider& provider) {
  if (provider.info->domain_attr->cq_data_size < sizeof(uint32_t)) {
    return absl::FailedPreconditionError(provider.name() + " has no completion data of 4 bytes");
  }
  const absl::StatusOr<std::string> tags = Tags(options);
  EXPERTD_RETURN_IF_ERROR(tags.status());
  return *tags == "auto" ? !WritesHaveData(provider) : *tags == "message";
}

absl::Status Check(const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(proxy::Settings::From(options, "fabric").status());
  EXPERTD_RETURN_IF_ERROR(Provider::NicCount(options).status());
  return Tags(options).status();
}

absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(Check(options));
  const auto binding = backend.BindThread();
  const NicAccess access = backend.nic_access();
  EXPERTD_ASSIGN_OR_RETURN(const auto providers,
                           Provider::Choose(options, access, Whereabouts::Of(access.pci_address)));
  return absl::StrCat("libfabric's provider ", providers[0].protocol());
}

absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context) {
  EXPERTD_ASSIGN_OR_RETURN(const auto settings, proxy::Settings::From(context.options, "fabric"));
  EXPERTD_ASSIGN_OR_RETURN(auto nics, OpenNics(context, settings.threads));
  return proxy::Open(context, settings, std::move(nics));
}

}  // namespace

absl::StatusOr<proxy::Nics> OpenNics(const TransportContext& context, int channels) {
  const auto binding = context.backend.BindThread();
  const View& view = context.view;
  const NicAccess access = context.backend.nic_access();
  EXPERTD_ASSIGN_OR_RETURN(const auto providers,
                           Provider::Choose(context.options, access, proxy::WhereaboutsOf(context),
                                            context.other_daemons));
  const bool sockets = providers[0].uses_sockets();
  if (sockets && TextOption(context.options, "fabric-provider").empty() && HasRdmaNic()) {
    context.warn(
        "rows go over TCP, which is slow, although this machine has an RDMA NIC; `expertctl "
        "doctor` says why no transport uses it");
  }
  EXPERTD_ASSIGN_OR_RETURN(const bool by_message, TagsByMessage(context.options, providers[0]));
  const Endpoint::Shape shape{
      .ranks = view.ranks(),
      .peers =
          static_cast<size_t>(Min(CeilDiv(view.ranks(), channels), view.ranks() - view.locals())),
      .tags_by_message = by_message,
      // A GPU's proxy polls its rings anyway, and a wait object costs an RDMA provider latency.
      .polled = access.gpu >= 0 && !sockets};
  proxy::Nics nics;
  for (const Provider& provider : providers) {
    std::vector<std::unique_ptr<Endpoint>> endpoints(channels);
    for (auto& endpoint : endpoints) {
      EXPERTD_ASSIGN_OR_RETURN(endpoint, Endpoint::Open(provider, shape));
    }
    nics.push_back(
        std::make_unique<FabricNic>(provider, view.rank, by_message, std::move(endpoints)));
  }
  return nics;
}

TransportKind Kind() {
  return {
      .name = "fabric",
      .preference = 10,
      .needs_daemon_placement = false,
      .options =
          {{"fabric-provider", "libfabric's provider (default: efa or cxi, else tcp)"},
           {"fabric-domain",
            "The NICs to choose from as fi_info names them, as a,b; or those of each GPU, as "
            "a,b/c,d (default: all; for tcp, the interface with the daemon's address)"},
           {"fabric-nics", "How many NICs a rank uses, 1 to 8 (default: its GPU's share, up to 4)"},
           {"fabric-tags",
            "How a peer learns of a write: data (completion data), message or auto (default)"},
           {"fabric-memory", proxy::kMemoryHelp},
           {"fabric-threads", proxy::kThreadsHelp}},
      .check = Check,
      .probe = Probe,
      .open = Open};
}

}  // namespace expertd::fabric
