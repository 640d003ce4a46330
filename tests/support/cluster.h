// Daemons of a test's own, among which groups span.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/fd.h"
#include "tests/support/daemon.h"

namespace expertd::test {

struct ClusterOptions {
  /// For every daemon.
  std::vector<std::string> flags;
  /// Optional: the words before a daemon's command, such as `ip netns exec NAME`.
  std::function<std::vector<std::string>(int node)> prefix;
  /// Optional: the address at which a daemon listens, if not 127.0.0.1.
  std::function<std::string(int node)> host;
  /// As for Daemon::Start().
  bool piped_logs = false;
};

/// The daemons share a secret, are named "node0" and so on, and have the first as their rendezvous.
/// So workers need only choose their sockets.
class Cluster {
 public:
  static absl::StatusOr<std::unique_ptr<Cluster>> Start(int nodes,
                                                        const ClusterOptions& options = {});

  int size() const { return static_cast<int>(nodes_.size()); }
  Daemon& node(int index) const { return *nodes_[index]; }
  /// Of a daemon's peer service.
  const std::string& address(int index) const { return addresses_[index]; }
  /// Each daemon's in turn.
  std::string Log() const;

  /// Starts a daemon that has ended again, on the same socket and port.
  absl::Status Restart(int index);
  /// Stops all, and returns the first error.
  absl::Status Stop();

 private:
  explicit Cluster(ClusterOptions options) : options_(std::move(options)) {}

  std::vector<std::string> FlagsOf(int index, const std::string& listen) const;

  const ClusterOptions options_;
  /// A file in memory, which the daemons inherit.
  Fd secret_;
  std::vector<std::unique_ptr<Daemon>> nodes_;
  std::vector<std::string> addresses_;
};

}  // namespace expertd::test
