#include "daemon/peer/credentials.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include <cerrno>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "daemon/common/log.h"
#include "kernels/protocol/limits.h"

namespace expertd {
namespace {

/// Bounds how long a recorded request can be sent again.
constexpr absl::Duration kMostSkew = absl::Minutes(5);
constexpr size_t kShortSecretBytes = 16;

/// The text of a file, without a byte order mark or the white space around it.
absl::StatusOr<std::string> ReadText(const char* flag, const std::string& path) {
  constexpr size_t kMaxBytes = 1 << 20;
  if (path.empty()) return std::string();
  std::ifstream file(path, std::ios::binary);
  std::string bytes(kMaxBytes, '\0');
  file.read(bytes.data(), kMaxBytes);
  const std::string subject = absl::StrCat(flag, " ", path);
  if (file.good()) return absl::InvalidArgumentError(subject + " is larger than 1 MiB");
  if (!file.eof()) return absl::ErrnoToStatus(errno, "cannot read " + subject);
  bytes.resize(file.gcount());
  const absl::string_view text =
      absl::StripAsciiWhitespace(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
  if (text.empty()) return absl::InvalidArgumentError(subject + " is empty");
  return std::string(text);
}

absl::StatusOr<std::string> ReadPem(const char* flag, const std::string& path) {
  EXPERTD_ASSIGN_OR_RETURN(std::string text, ReadText(flag, path));
  if (path.empty() || absl::StrContains(text, "-----BEGIN ")) return text;
  return absl::InvalidArgumentError(absl::StrCat(flag, " ", path, " is not in PEM format"));
}

std::string Prove(const std::string& secret, std::string_view purpose,
                  const v1::Envelope& envelope) {
  const std::string text =
      absl::StrCat(std::string(purpose), " ", envelope.protocol_version(), " ", envelope.sent_ms(),
                   " ", envelope.nonce().size(), " ", envelope.nonce(), envelope.body());
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned int bytes = 0;
  HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest, &bytes);
  return {digest, digest + bytes};
}

absl::Status CheckProof(const std::string& secret, std::string_view purpose,
                        const v1::Envelope& envelope) {
  const std::string proof = Prove(secret, purpose, envelope);
  if (proof.empty() || proof.size() != envelope.proof().size() ||
      CRYPTO_memcmp(proof.data(), envelope.proof().data(), proof.size()) != 0) {
    return absl::UnauthenticatedError(
        "the daemons do not share a secret; give each the same --peer-secret-file");
  }
  if (absl::AbsDuration(absl::Now() - absl::FromUnixMillis(envelope.sent_ms())) > kMostSkew) {
    return absl::UnauthenticatedError(absl::StrCat("the clocks of the daemons differ by more than ",
                                                   absl::FormatDuration(kMostSkew)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Credentials> Credentials::Load(const Settings& settings) {
  Credentials loaded;
  EXPERTD_ASSIGN_OR_RETURN(loaded.secret,
                           ReadText("--peer-secret-file", settings.peer_secret_file));
  EXPERTD_ASSIGN_OR_RETURN(loaded.certificate, ReadPem("--peer-cert", settings.peer_cert));
  EXPERTD_ASSIGN_OR_RETURN(loaded.key, ReadPem("--peer-key", settings.peer_key));
  EXPERTD_ASSIGN_OR_RETURN(loaded.authority, ReadPem("--peer-ca", settings.peer_ca));
  if (!loaded.secret.empty() && loaded.secret.size() < kShortSecretBytes) {
    Log(LogLevel::kWarning,
        absl::StrFormat("the peer secret has under %d bytes, and can be guessed",
                        kShortSecretBytes));
  }
  return loaded;
}

v1::Envelope Credentials::Seal(std::string_view purpose, const std::string& nonce,
                               const google::protobuf::MessageLite& body) const {
  v1::Envelope envelope;
  envelope.set_body(body.SerializeAsString());
  envelope.set_protocol_version(kProtocolVersion);
  envelope.set_nonce(nonce);
  envelope.set_sent_ms(absl::ToUnixMillis(absl::Now()));
  if (!secret.empty()) envelope.set_proof(Prove(secret, purpose, envelope));
  return envelope;
}

absl::Status Credentials::Unseal(std::string_view purpose, const v1::Envelope& envelope,
                                 google::protobuf::MessageLite& body) const {
  if (!secret.empty()) EXPERTD_RETURN_IF_ERROR(CheckProof(secret, purpose, envelope));
  if (envelope.protocol_version() != kProtocolVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "one daemon has protocol version %d, and the other (expertd %s) has version %d; install "
        "the same release on all nodes",
        envelope.protocol_version(), EXPERTD_VERSION, kProtocolVersion));
  }
  if (body.ParseFromString(envelope.body())) return absl::OkStatus();
  return absl::InvalidArgumentError("a daemon has sent a message that cannot be read");
}

}  // namespace expertd
