#include "daemon/transport/gin/gin.h"

#include "absl/strings/str_cat.h"
#include "daemon/transport/gin/network.h"
#include "daemon/transport/gin/probe.h"
#include "kernels/cuda/gin_kernels.h"
#include "kernels/protocol/admit.h"

namespace expertd::gin {
namespace {

class GinTransport : public Transport {
 public:
  GinTransport(TransportContext context, const Library& library, const ncclUniqueId& id)
      : context_(std::move(context)), library_(library), endpoint_address_(AddressFor(id)) {}

  std::string endpoint_address() const override { return endpoint_address_; }

  absl::Status Connect(std::span<const std::string> endpoint_addresses,
                       absl::Time deadline) override {
    EXPERTD_ASSIGN_OR_RETURN(auto connected,
                             Network::Connect(context_, library_, endpoint_addresses, deadline));
    const absl::MutexLock lock(&mutex_);
    network_ = std::move(connected);
    return absl::OkStatus();
  }

  void Configure(ServeOptions& options) override {
    options.launch = [this](const View& view, const Service& service, int sms, Stream stream) {
      if (network() == nullptr) return absl::FailedPreconditionError("gin is not connected");
      const gpu::Kernel kernel = service.protocol == kLowLatency
                                     ? gpu::LowLatencyGinKernel(view.ranks())
                                     : gpu::GinKernel();
      return gpu::Device::Launch(kernel, sms, static_cast<cudaStream_t>(stream), false,
                                 {&view, &service, &network()->port()});
    };
  }

  absl::Status Flush(absl::Time deadline) override {
    return network() == nullptr ? absl::OkStatus() : network()->Flush(deadline);
  }

  std::string description() const override {
    std::string nccl = absl::StrCat("NCCL ", VersionText(library_.version));
    if (network() == nullptr) return nccl;
    const GinPort& port = network()->port();
    return absl::StrCat(nccl, ", ", port.contexts, " GIN contexts, up to ",
                        GinCredits::kCounters * port.credits.size(), " operations a queue");
  }

  std::vector<LinkCounters> counters() const override {
    if (network() == nullptr) return std::vector<LinkCounters>(context_.view.ranks());
    return network()->counters();
  }

 private:
  /// Null until Connect has succeeded.
  const Network* network() const {
    const absl::MutexLock lock(&mutex_);
    return network_.get();
  }

  const TransportContext context_;
  const Library library_;
  const std::string endpoint_address_;
  mutable absl::Mutex mutex_;
  std::unique_ptr<Network> network_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context) {
  EXPERTD_RETURN_IF_ERROR(RequireGpu(context.backend));
  EXPERTD_ASSIGN_OR_RETURN(const Settings settings, Settings::From(context.options));
  EXPERTD_ASSIGN_OR_RETURN(const auto device, gpu::Device::Open(context.backend.device()));
  const gpu::Device::Scope scope(*device);
  EXPERTD_RETURN_IF_ERROR(gpu::Device::Load(gpu::GinKernel()));
  EXPERTD_RETURN_IF_ERROR(gpu::Device::Load(gpu::LowLatencyGinKernel(1)));
  EXPERTD_ASSIGN_OR_RETURN(const Library library, Library::Load(settings.library));
  EXPERTD_ASSIGN_OR_RETURN(const ncclUniqueId id, library.NewId());
  return std::make_unique<GinTransport>(context, library, id);
}

}  // namespace

TransportKind Kind() {
  return {.name = "gin",
          .preference = 40,
          .needs_daemon_placement = true,
          .options = {{kLibraryOption, "The NCCL library to load; default libnccl.so.2"},
                      {kDepthOption, "Entries in each of NCCL's GIN queues; default 128"}},
          .check = [](const TransportOptions& options) { return Settings::From(options).status(); },
          .probe = Probe,
          .open = Open};
}

}  // namespace expertd::gin
