#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/status.h"
#include "daemon/common/settings.h"
#include "expertd/v1/peer.pb.h"

namespace expertd {

/// How daemons prove themselves to one another: by mutual TLS, by a shared secret, or by both. The
/// secret never leaves the process, as a worker may name any rendezvous.
///
/// A request bears the time of the daemon that gets it, which bounds how long a recording can be
/// sent again. A daemon's time starts as the date and then runs steadily, and a caller that guesses
/// it wrongly is told. So no two clocks need agree. A reply is bound to its request by the nonce.
struct Credentials {
  /// Reads the files that the settings name.
  static absl::StatusOr<Credentials> Load(const Settings& settings);

  bool tls() const { return !certificate.empty(); }

  /// `purpose` tells the methods, and their requests and replies, apart. `lead` is how far
  /// the receiver's time is ahead of this daemon's.
  v1::Envelope Seal(std::string_view purpose, const std::string& nonce,
                    const google::protobuf::MessageLite& body, absl::Duration lead = {}) const;
  absl::Status Unseal(std::string_view purpose, const v1::Envelope& envelope,
                      google::protobuf::MessageLite& body) const;

  /// Whether a request that has been unsealed bears about this daemon's time.
  bool IsFresh(const v1::Envelope& request) const;
  /// What to tell the sender of one that does not.
  std::string TellTime(const v1::Envelope& request) const;
  /// The `lead` of the daemon that has said `told`, if that answers the request with `nonce`.
  std::optional<absl::Duration> LearnLead(const std::string& told, const std::string& nonce) const;

  std::string secret;
  // In PEM.
  std::string certificate;
  std::string key;
  std::string authority;
  /// What a peer's certificate must name in place of the peer's host, unless it is empty.
  std::string tls_name;
  /// This daemon's time, less SteadyNow().
  absl::Duration origin = WallNow() - SteadyNow();
};

}  // namespace expertd
