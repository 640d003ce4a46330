#pragma once

#include <optional>

#include "daemon/transport/common/greeting.h"
#include "daemon/transport/mlx5/devx.h"
#include "daemon/transport/mlx5/error_watch.h"
#include "daemon/transport/mlx5/poster.h"
#include "daemon/transport/verbs/hailer.h"
#include "daemon/transport/verbs/registration.h"

namespace expertd::mlx5 {

constexpr const char* kDepthOption = "mlx5-depth";

/// A rank's queue pairs to all ranks of other nodes, and the port through which its kernels post.
/// The methods are those of a Transport.
class Network {
 public:
  static absl::Status Check(const TransportOptions& options);
  static absl::StatusOr<std::string> Probe(Backend& backend, const TransportOptions& options);
  static absl::StatusOr<std::unique_ptr<Network>> Open(const TransportContext& context,
                                                       Poster& poster);

  std::string endpoint_address() const;
  absl::Status Connect(std::span<const std::string> endpoint_addresses, absl::Time deadline);
  absl::Status Flush(absl::Time deadline) const;
  std::string description() const;
  std::vector<LinkCounters> counters() const;

  const Port& port() const { return port_; }

 private:
  /// By peer: why its link is not proved.
  using Causes = std::map<int, std::string>;

  Network(TransportContext context, Poster& poster, verbs::Adapter adapter)
      : context_(std::move(context)), poster_(poster), adapter_(std::move(adapter)) {}

  const View& view() const { return context_.view; }
  /// Queues are numbered by peer, without this node's ranks, and then by lane.
  int QueueOf(int peer, int lane) const;
  int PeerOf(int queue) const;

  absl::Status RegisterMemory();
  absl::Status CreateQueues(uint32_t depth);
  absl::StatusOr<Peer> ConnectTo(int peer, std::string_view endpoint_address, int turn);
  Causes AwaitHails(std::span<const int> peers, absl::Time deadline);
  absl::StatusOr<Causes> Greet(std::span<const int> peers, absl::Time deadline);
  /// Adds to `cause` who and what has failed, and the NIC's last event.
  std::string Unreachable(int peer, std::string_view cause) const;
  void ReportError(int queue, std::string_view cause);

  // Each member needs those above it while it lives.
  const TransportContext context_;
  Poster& poster_;
  const verbs::Adapter adapter_;
  const verbs::Address address_ = verbs::Address::Of(adapter_.route);
  /// After Connect(), only the watch's thread uses it.
  verbs::Hailer hailer_{adapter_, view().rank, view().ranks()};
  uint64_t sink_ = 0;
  verbs::Registration sink_region_;
  verbs::Registration signals_;
  verbs::Registration payload_;
  std::unique_ptr<QueueMemory> memory_;
  std::optional<Devx> devx_;
  Mapping registers_;
  std::vector<QueuePair> pairs_;
  Port port_{};
  /// By rank. Only the watch's thread uses it.
  std::vector<bool> reported_;
  std::optional<ErrorWatch> watch_;
};

}  // namespace expertd::mlx5
