// The flags of PeerSettings, but for the durations. Only flags.cc includes this, as CLI11 is slow
// to compile.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "daemon/common/peer_settings.h"
#include "daemon/peer/address.h"
#include "daemon/supervisor/joining/transport_choice.h"
#include "daemon/transport/kinds.h"

namespace expertd {

inline void AddPeerFlags(CLI::App& app, PeerSettings& settings) {
  const auto add = [&app](const char* name, std::string& value, const char* type,
                          const char* help) {
    return app.add_option(name, value, help)->type_name(type)->group("Nodes");
  };
  add("--peer-listen", settings.peer_listen, "HOST:PORT",
      "Where other daemons connect; port 0 takes any. Without it, groups lie on one node");
  add("--peer-advertise", settings.peer_advertise, "HOST[:PORT]",
      "How other nodes reach this one; default: as it listens, or else by the host's name");
  add("--peer-secret-file", settings.peer_secret_file, "FILE", "A secret that all daemons share");
  add("--peer-cert", settings.peer_cert, "FILE",
      "This daemon's certificate for mutual TLS, in PEM");
  add("--peer-key", settings.peer_key, "FILE", "Its private key");
  add("--peer-ca", settings.peer_ca, "FILE", "The authority that signs all daemons' certificates");
  add("--peer-tls-name", settings.peer_tls_name, "NAME",
      "The DNS name that peers' certificates must have; default: each peer's host");
  app.add_flag("--peer-insecure", settings.peer_insecure, "Trust whoever reaches --peer-listen")
      ->group("Nodes");
  add("--node-name", settings.node_name, "NAME", "For errors and status; default: the host's name");
  add("--rendezvous", settings.rendezvous, "HOST:PORT",
      "The peer service at which groups form, or `self`, unless a worker names one");
  add("--transport", settings.transport, "NAME",
      "What carries rows between nodes, unless a worker names one")
      ->capture_default_str();
  for (const TransportKind& kind : TransportKinds()) {
    for (const auto& [view, help] : kind.options) {
      const std::string name(view);
      // Transports may share an option.
      if (app.get_option_no_throw("--" + name) != nullptr) continue;
      const auto set = [name, &settings](const std::string& value) {
        settings.transport_options[name] = value;
      };
      app.add_option_function<std::string>("--" + name, set, std::string(help))
          ->type_name("VALUE")
          ->group("Transports");
    }
  }
  app.add_flag(
      "--init", settings.init,
      "Run the supervisor as a child, and start another if it dies. For a container's PID 1");
}

inline void Require(const absl::Status& status) {
  if (!status.ok()) throw CLI::ValidationError(std::string(status.message()));
}

/// Throws CLI::ValidationError for values that are wrong, alone or together.
inline void CheckPeerFlags(const PeerSettings& settings) {
  constexpr size_t kMaxNameBytes = 64;
  const auto require = [](bool condition, const char* message) {
    if (!condition) throw CLI::ValidationError(message);
  };
  Require(CheckTransportName("--transport", settings.transport));
  require(settings.node_name.size() <= kMaxNameBytes &&
              std::ranges::all_of(settings.node_name, absl::ascii_isgraph),
          "--node-name takes up to 64 printable ASCII characters, with no space");
  const bool tls = !settings.peer_cert.empty();
  require(tls == !settings.peer_key.empty() && tls == !settings.peer_ca.empty(),
          "--peer-cert, --peer-key and --peer-ca go together");
  require(tls || settings.peer_tls_name.empty(), "--peer-tls-name needs --peer-cert");
  const auto is_of_dns = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '.'; };
  require(std::ranges::all_of(settings.peer_tls_name, is_of_dns),
          "--peer-tls-name takes a DNS name, with no port and no wildcard");
  if (settings.peer_listen.empty()) {
    require(settings.rendezvous.empty() && settings.peer_advertise.empty(),
            "--rendezvous and --peer-advertise need --peer-listen");
    return;
  }
  Require(ParseAddress("--peer-listen", settings.peer_listen, 0).status());
  if (!settings.rendezvous.empty() && settings.rendezvous != kOwnRendezvous) {
    Require(ParseAddress("--rendezvous", settings.rendezvous, 1).status());
  }
  const bool secure = tls || !settings.peer_secret_file.empty();
  require(secure || settings.peer_insecure,
          "--peer-listen needs --peer-secret-file, or --peer-cert, --peer-key and --peer-ca, or "
          "else --peer-insecure");
  require(!secure || !settings.peer_insecure,
          "--peer-insecure excludes a secret and a certificate");
}

}  // namespace expertd
