#pragma once

#include <map>
#include <string>

#include "absl/time/time.h"

namespace expertd {

/// The operator's settings for groups that span nodes, and for stopping and handing over.
/// docs/operating/network.md and docs/operating/daemon.md describe each.
struct PeerSettings {
  /// Empty means no peer service.
  std::string peer_listen;
  std::string peer_advertise;
  std::string peer_secret_file;
  std::string peer_cert;
  std::string peer_key;
  std::string peer_ca;
  /// Empty means that a peer's certificate must name the host as it is addressed.
  std::string peer_tls_name;
  bool peer_insecure = false;
  /// Empty means the host's name.
  std::string node_name;
  std::string rendezvous;
  std::string transport = "auto";
  std::map<std::string, std::string> transport_options;

  absl::Duration drain_grace = absl::Seconds(10);
  absl::Duration adopt_within = absl::Seconds(10);
  bool init = false;
};

}  // namespace expertd
