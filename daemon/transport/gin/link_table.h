// The port's links in GPU memory, and the host's way to look at them.
#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/transport/common/transport.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/gin_port.cuh"
#include "kernels/net/gin_greeting.h"

namespace expertd::gin {

/// Any thread may call any method, also while kernels use the port.
class LinkTable {
 public:
  /// What a rank has sent to one peer, on all contexts.
  struct Peer {
    LinkCounters counters;
    /// Operations on the links that kernels have not given up.
    uint64_t posted = 0;
    uint64_t finished = 0;
  };

  /// `members` are the ranks of the communicator, in its order.
  static absl::StatusOr<std::unique_ptr<LinkTable>> Create(Backend& backend,
                                                           std::shared_ptr<gpu::Device> device,
                                                           const NcclNet& net, GinCredits credits,
                                                           int ranks,
                                                           const std::vector<int>& members);

  const GinPort& port() const { return port_; }

  /// By rank, or what the last call returned if the GPU does not answer soon. It runs no kernel.
  std::vector<LinkCounters> Counters();
  /// By rank, with Peer::finished up to date.
  absl::StatusOr<std::vector<Peer>> Survey(absl::Time deadline);
  /// As Greeter::step. No other kernel uses the port yet.
  absl::StatusOr<std::vector<std::vector<int>>> Greet(const GinGreeting& greeting, bool post,
                                                      absl::Time deadline);

 private:
  LinkTable(Backend& backend, std::shared_ptr<gpu::Device> device, int ranks)
      : backend_(backend), device_(std::move(device)), peers_(ranks) {}

  absl::Status Read(absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_.get()); }

  Backend& backend_;
  const std::shared_ptr<gpu::Device> device_;
  GinPort port_{};
  int links_ = 0;
  Mapping memory_;
  /// Pinned, so that a copy to it does not block.
  std::shared_ptr<GinLink[]> copy_;
  std::shared_ptr<void> stream_;
  absl::Mutex mutex_;
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd::gin
