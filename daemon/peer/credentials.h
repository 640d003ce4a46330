#pragma once

#include <string>
#include <string_view>

#include "base/status.h"
#include "daemon/common/settings.h"
#include "expertd/v1/peer.pb.h"

namespace expertd {

/// How daemons prove themselves to one another: by mutual TLS, by a shared secret, or by both. The
/// secret never leaves the process, as a worker may name any rendezvous.
struct Credentials {
  /// Reads the files that the settings name.
  static absl::StatusOr<Credentials> Load(const Settings& settings);

  bool tls() const { return !certificate.empty(); }

  /// `purpose` tells the methods, and their requests and replies, apart.
  v1::Envelope Seal(std::string_view purpose, const std::string& nonce,
                    const google::protobuf::MessageLite& body) const;
  absl::Status Unseal(std::string_view purpose, const v1::Envelope& envelope,
                      google::protobuf::MessageLite& body) const;

  std::string secret;
  // In PEM.
  std::string certificate;
  std::string key;
  std::string authority;
};

}  // namespace expertd
