// Ranks on one GPU, joined by the real NCCL over the loopback plugin, with no daemon.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "daemon/transport/gin/network.h"
#include "tests/gin/step.h"
#include "tests/support/workers.h"

namespace expertd::test {

/// One rank, which is a node. Methods add a failure to the test if the GPU or NCCL fails.
class Rig {
 public:
  using EndpointAddresses = std::array<std::array<char, 256>, kMaxStepRanks>;

  /// Runs `body` in each of `ranks` processes, or skips where there is no GPU.
  static void Run(int ranks, const std::function<void(Rig&)>& body);

  int rank() const { return worker_.rank(); }
  bool Meet() { return worker_.Meet(); }
  Backend& backend() { return *backend_; }
  Board& board() { return context_->board; }
  gin::Network& network() { return *network_; }
  /// One bit for each peer that on_link_error has named.
  uint32_t lost() const { return lost_; }

  /// All ranks call this, and those with a bit in `members` get an endpoint address. Of those, the
  /// ones that also have one in `absent` do not connect.
  absl::Status Connect(uint32_t members = ~0U, uint32_t absent = 0,
                       absl::Duration limit = absl::Seconds(40));
  void Disconnect() { network_.reset(); }

  /// Returns why a wait was given up, and fails the test on a wrong word.
  Fault Do(const Step& step);
  /// Read by the host.
  bool HasArrived(int lane, int source, int pieces);

 private:
  Rig(Worker& worker, EndpointAddresses& endpoint_addresses, std::unique_ptr<Backend> backend)
      : worker_(worker), endpoint_addresses_(endpoint_addresses), backend_(std::move(backend)) {}

  absl::Status Start();

  Worker& worker_;
  EndpointAddresses& endpoint_addresses_;
  const std::unique_ptr<Backend> backend_;
  Fd window_fd_;
  Mapping window_;
  Mapping result_;
  std::shared_ptr<void> board_page_;
  Mapping pinned_board_;
  std::shared_ptr<void> stream_;
  gin::Library library_;
  std::atomic<uint32_t> lost_ = 0;
  std::optional<TransportContext> context_;
  std::unique_ptr<gin::Network> network_;
};

}  // namespace expertd::test
