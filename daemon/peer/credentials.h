#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/status.h"
#include "daemon/common/settings.h"
#include "expertd/v1/peer.pb.h"

namespace expertd {

/// How daemons authenticate one another: by mutual TLS, by a shared secret, or by both. The secret
/// never leaves the process, as a worker may name any rendezvous.
///
/// A request is stamped with the receiver's time, which bounds how long it can be replayed. A
/// daemon's time starts as the date and then runs steadily. A caller whose stamp is off is told the
/// right time, so no two clocks need agree. A reply is bound to its request by the nonce.
struct Credentials {
  /// Reads the files that the settings name.
  static absl::StatusOr<Credentials> Load(const Settings& settings);

  bool tls() const { return !certificate.empty(); }

  /// Wraps `body` in an envelope with its HMAC. `purpose` tells the methods, and their requests and
  /// replies, apart. `lead` is how far the receiver's time is ahead of this daemon's.
  v1::Envelope Seal(std::string_view purpose, const std::string& nonce,
                    const google::protobuf::MessageLite& body, absl::Duration lead = {}) const;
  absl::Status Unseal(std::string_view purpose, const v1::Envelope& envelope,
                      google::protobuf::MessageLite& body) const;

  /// Whether an unsealed request's stamp is close enough to this daemon's time.
  bool IsFresh(const v1::Envelope& request) const;
  /// Tells the sender of a stale request this daemon's time, for LearnLead().
  std::string TellTime(const v1::Envelope& request) const;
  /// The `lead` from another daemon's TellTime(), if `told` answers the request with `nonce`.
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
