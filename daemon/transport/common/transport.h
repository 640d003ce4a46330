// An engine's interface to the network. kernels/protocol/port.h has the kernels' side.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/host/backend.h"

namespace expertd {

/// The operator's overrides, by the names in TransportKind::options.
using TransportOptions = std::map<std::string, std::string>;

/// What a transport is opened with. Everything that it refers to outlives the transport.
struct TransportContext {
  Backend& backend;
  /// With all the node's windows mapped, and initialised.
  View view;
  /// The host's address of view.board.
  Board& board;
  /// The rank's own window: a VMM descriptor, or a memfd.
  int window_fd;
  TransportOptions options;
  /// The address at which other nodes reach this node's daemon, without its port.
  std::string host;
  /// Any thread calls this, once for each peer that can no longer be reached. The status names the
  /// NIC and the peer.
  std::function<void(int peer, const absl::Status&)> on_link_error;
  /// Other daemons of the group, as far as they are known. Each is HOST:PORT.
  std::vector<std::string> other_daemons;
  /// Any thread calls this with what an operator should know: that rows take a slow way, or that a
  /// NIC has reported trouble.
  std::function<void(const std::string&)> warn = [](const std::string&) {};
};

struct LinkCounters {
  uint64_t put_bytes = 0;
  uint64_t puts = 0;
  uint64_t signals = 0;
};

/// When the destructor returns, nothing more is written to the window. Neither it nor any method
/// waits without bound. An engine may then open another transport on the same window.
class Transport {
 public:
  virtual ~Transport() = default;

  /// What every peer needs to reach this rank.
  virtual std::string endpoint_address() const = 0;
  /// Takes each rank's endpoint address; that of a masked rank is empty. All ranks call it at about
  /// the same time, and no kernel runs before it has returned on all of them.
  virtual absl::Status Connect(std::span<const std::string> endpoint_addresses,
                               absl::Time deadline) = 0;
  /// Sets options.launch if kernels drive the transport themselves.
  virtual void Configure(ServeOptions& /*options*/) {}
  /// Called with no kernel running, before the destructor. Once both have returned, everything that
  /// kernels sent to reachable peers has arrived.
  virtual absl::Status Flush(absl::Time /*deadline*/) { return absl::OkStatus(); }

  /// For people: the NIC or provider, and how the window is registered.
  virtual std::string description() const = 0;
  /// What has been sent to each rank. Any thread may ask.
  virtual std::vector<LinkCounters> counters() const = 0;
};

struct TransportKind {
  std::string_view name;
  /// `auto` takes the transport with the highest preference that all ranks have. 0 means never.
  int preference;
  /// Whether only the engine's persistent kernel can use it.
  bool needs_daemon_placement;
  /// Each override's name, which is also the daemon's flag, and its help.
  std::vector<std::pair<std::string_view, std::string_view>> options;
  /// Refuses option values that are invalid on any machine. It opens no device.
  absl::Status (*check)(const TransportOptions& options);
  /// Says quickly what the transport would use on this machine, or why it cannot work here.
  absl::StatusOr<std::string> (*probe)(Backend& backend, const TransportOptions& options);
  absl::StatusOr<std::unique_ptr<Transport>> (*open)(const TransportContext& context);
};

}  // namespace expertd
