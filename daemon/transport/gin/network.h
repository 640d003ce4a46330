// A rank's connection to its peers: all that a GinPort refers to.
#pragma once

#include <memory>
#include <thread>

#include "base/clock.h"
#include "daemon/transport/gin/communicator.h"
#include "daemon/transport/gin/link_table.h"
#include "daemon/transport/gin/members.h"
#include "daemon/transport/gin/settings.h"

namespace expertd::gin {

class Network {
 public:
  /// As Transport::Connect. `context` outlives the network.
  static absl::StatusOr<std::unique_ptr<Network>> Connect(
      const TransportContext& context, const Library& library,
      std::span<const std::string> endpoint_addresses, absl::Time deadline);

  Network(const Network&) = delete;
  /// No kernel uses the port any more.
  ~Network();

  const GinPort& port() const { return links_->port(); }
  std::vector<LinkCounters> counters() const { return links_->Counters(); }
  /// Waits until all that kernels have sent has finished, but for peers that are gone.
  absl::Status Flush(absl::Time deadline) const;

 private:
  explicit Network(const TransportContext& context) : context_(context) {}

  absl::Status Greet(std::span<const int> members, absl::Time deadline) const;
  /// The peers that have not acknowledged all that was sent to them, and are not gone.
  std::vector<int> Behind(const std::vector<LinkTable::Peer>& peers) const;
  void Watch();

  const TransportContext& context_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<LinkTable> links_;
  Notification stopping_;
  std::thread watcher_;
};

/// A plan for a communicator on the GPU, with all but its members. It maps the window once more.
absl::StatusOr<Communicator::Plan> PlanFor(Backend& backend, int window_fd, uint64_t window_bytes,
                                           int ranks);

}  // namespace expertd::gin
