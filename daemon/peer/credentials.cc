#include "daemon/peer/credentials.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/pem.h>

#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "daemon/common/log.h"
#include "kernels/abi/limits.h"

namespace expertd {
namespace {

/// Bounds how long a recorded request can be replayed.
constexpr absl::Duration kMaxSkew = absl::Minutes(5);
constexpr char kTimePurpose[] = "time";
constexpr size_t kShortSecretBytes = 16;

/// The text of a file, without a byte order mark or the white space around it.
absl::StatusOr<std::string> ReadText(SettingFiles& files, const char* flag,
                                     const std::string& path) {
  if (path.empty()) return std::string();
  const std::string subject = absl::StrCat(flag, " ", path);
  EXPERTD_ASSIGN_OR_RETURN(const std::string bytes, files.Read(path, subject));
  const absl::string_view text =
      absl::StripAsciiWhitespace(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
  if (text.empty()) return absl::InvalidArgumentError(subject + " is empty");
  return std::string(text);
}

absl::StatusOr<std::string> ReadPem(SettingFiles& files, const char* flag,
                                    const std::string& path) {
  EXPERTD_ASSIGN_OR_RETURN(std::string text, ReadText(files, flag, path));
  if (path.empty() || absl::StrContains(text, "-----BEGIN ")) return text;
  return absl::InvalidArgumentError(absl::StrCat(flag, " ", path, " is not in PEM format"));
}

template <class T>
std::unique_ptr<T, void (*)(T*)> ParsePem(const std::string& text,
                                          T* (*parse)(BIO*, T**, pem_password_cb*, void*),
                                          void (*destroy)(T*)) {
  const std::unique_ptr<BIO, void (*)(BIO*)> source(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_vfree);
  // Without a passphrase, OpenSSL would ask the terminal for one.
  char no_passphrase[] = "";
  return {parse(source.get(), nullptr, nullptr, no_passphrase), destroy};
}

/// gRPC would start with a bad certificate or key, and then fail every connection.
absl::Status CheckCertificates(const Credentials& loaded, const Settings& settings) {
  const absl::Cleanup clear = [] { ERR_clear_error(); };
  const auto refuse = [](const auto&... words) {
    return absl::InvalidArgumentError(absl::StrCat(words...));
  };
  const auto certificate = ParsePem(loaded.certificate, PEM_read_bio_X509, X509_free);
  const auto key = ParsePem(loaded.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (certificate == nullptr)
    return refuse("--peer-cert ", settings.peer_cert, " holds no certificate");
  if (key == nullptr)
    return refuse("--peer-key ", settings.peer_key,
                  " holds no private key that needs no passphrase");
  if (ParsePem(loaded.authority, PEM_read_bio_X509_AUX, X509_free) == nullptr) {
    return refuse("--peer-ca ", settings.peer_ca, " holds no certificate");
  }
  if (X509_check_private_key(certificate.get(), key.get()) == 1) return absl::OkStatus();
  return refuse("--peer-cert ", settings.peer_cert, " and --peer-key ", settings.peer_key,
                " are no pair");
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
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Credentials> Credentials::Load(const Settings& settings) {
  Credentials loaded;
  SettingFiles& files = *settings.files;
  EXPERTD_ASSIGN_OR_RETURN(loaded.secret,
                           ReadText(files, "--peer-secret-file", settings.peer_secret_file));
  EXPERTD_ASSIGN_OR_RETURN(loaded.certificate, ReadPem(files, "--peer-cert", settings.peer_cert));
  EXPERTD_ASSIGN_OR_RETURN(loaded.key, ReadPem(files, "--peer-key", settings.peer_key));
  EXPERTD_ASSIGN_OR_RETURN(loaded.authority, ReadPem(files, "--peer-ca", settings.peer_ca));
  loaded.tls_name = settings.peer_tls_name;
  if (loaded.tls()) EXPERTD_RETURN_IF_ERROR(CheckCertificates(loaded, settings));
  if (!loaded.secret.empty() && loaded.secret.size() < kShortSecretBytes) {
    Log(LogLevel::kWarning,
        absl::StrFormat("the peer secret has under %d bytes, and can be guessed",
                        kShortSecretBytes));
  }
  return loaded;
}

v1::Envelope Credentials::Seal(std::string_view purpose, const std::string& nonce,
                               const google::protobuf::MessageLite& body,
                               absl::Duration lead) const {
  v1::Envelope envelope;
  envelope.set_body(body.SerializeAsString());
  envelope.set_protocol_version(kProtocolVersion);
  envelope.set_nonce(nonce);
  envelope.set_sent_ms(absl::ToUnixMillis(SteadyNow() + origin + lead));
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

bool Credentials::IsFresh(const v1::Envelope& request) const {
  const absl::Duration age = SteadyNow() + origin - absl::FromUnixMillis(request.sent_ms());
  return secret.empty() || absl::AbsDuration(age) <= kMaxSkew;
}

std::string Credentials::TellTime(const v1::Envelope& request) const {
  return Seal(kTimePurpose, request.nonce(), v1::Envelope()).SerializeAsString();
}

std::optional<absl::Duration> Credentials::LearnLead(const std::string& told,
                                                     const std::string& nonce) const {
  v1::Envelope envelope;
  if (secret.empty() || !envelope.ParseFromString(told) || envelope.nonce() != nonce ||
      !CheckProof(secret, kTimePurpose, envelope).ok()) {
    return std::nullopt;
  }
  return absl::FromUnixMillis(envelope.sent_ms()) - (SteadyNow() + origin);
}

}  // namespace expertd
