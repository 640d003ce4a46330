#include "daemon/transport/mlx5/mlx5.h"

#include "daemon/transport/mlx5/network.h"

namespace expertd::mlx5 {
namespace {

class Mlx5Transport : public Transport {
 public:
  Mlx5Transport(std::unique_ptr<Poster> poster, std::unique_ptr<Network> network)
      : poster_(std::move(poster)), network_(std::move(network)) {}

  std::string endpoint_address() const override { return network_->endpoint_address(); }
  absl::Status Connect(std::span<const std::string> endpoint_addresses,
                       absl::Time deadline) override {
    return network_->Connect(endpoint_addresses, deadline);
  }
  void Configure(ServeOptions& options) override {
    options.launch = [this](const View& view, const Service& service, int sms, Stream stream) {
      return poster_->Launch(network_->port(), view, service, sms, stream);
    };
  }
  absl::Status Flush(absl::Time deadline) override { return network_->Flush(deadline); }
  std::string description() const override { return network_->description(); }
  std::vector<LinkCounters> counters() const override { return network_->counters(); }

 private:
  const std::unique_ptr<Poster> poster_;
  const std::unique_ptr<Network> network_;
};

absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context) {
  std::unique_ptr<Poster> poster = CpuPoster();
#if EXPERTD_CUDA
  if (context.backend.nic_access().gpu >= 0) {
    EXPERTD_ASSIGN_OR_RETURN(poster, GpuPoster(context.backend));
  }
#endif
  EXPERTD_ASSIGN_OR_RETURN(auto network, Network::Open(context, *poster));
  return std::make_unique<Mlx5Transport>(std::move(poster), std::move(network));
}

}  // namespace

TransportKind Kind() {
  return {.name = "mlx5",
          .preference = 0,
          .needs_daemon_placement = true,
          .options = {{kDepthOption,
                       "Slots in each mlx5 send queue: 64, 128, 256 (default), 512 or 1024"}},
          .check = Network::Check,
          .probe = Network::Probe,
          .open = Open};
}

}  // namespace expertd::mlx5
