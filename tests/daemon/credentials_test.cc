// Which messages of another daemon are taken.

#include "daemon/peer/credentials.h"

#include "absl/strings/str_cat.h"
#include "kernels/abi/limits.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

using Code = absl::StatusCode;

v1::Envelope SealedBy(const Credentials& sender) {
  v1::Report report;
  report.set_group("g");
  return sender.Seal("Exchange", "nonce", report);
}

TEST(CredentialsTest, AMessageOfAnotherProtocolVersionIsRefusedUnread) {
  const Credentials credentials;
  v1::Envelope envelope = SealedBy(credentials);
  v1::Report report;
  // A sender that names no version has 0.
  for (const uint32_t version : {0U, kProtocolVersion - 1U, kProtocolVersion + 1U}) {
    envelope.set_protocol_version(version);
    EXPECT_TRUE(Fails(credentials.Unseal("Exchange", envelope, report), Code::kFailedPrecondition,
                      {absl::StrCat("has protocol version ", version, ","),
                       absl::StrCat("has version ", kProtocolVersion, ";"), "same release"}));
    EXPECT_EQ(report.group(), "");
  }
  EXPECT_OK(credentials.Unseal("Exchange", SealedBy(credentials), report));
  EXPECT_EQ(report.group(), "g");
}

TEST(CredentialsTest, TheProofCoversThePurposeAndEveryField) {
  const Credentials credentials{.secret = "correct horse battery"};
  const v1::Envelope sound = SealedBy(credentials);
  v1::Report report;
  EXPECT_OK(credentials.Unseal("Exchange", sound, report));
  EXPECT_TRUE(Fails(credentials.Unseal("Exchange reply", sound, report), Code::kUnauthenticated));

  std::vector<v1::Envelope> changed(5, sound);
  changed[0].set_protocol_version(kProtocolVersion + 1);
  changed[1].set_nonce("other");
  changed[2].set_sent_ms(sound.sent_ms() + 1);
  changed[3].clear_body();
  changed[4].clear_proof();
  for (const v1::Envelope& envelope : changed) {
    EXPECT_TRUE(Fails(credentials.Unseal("Exchange", envelope, report), Code::kUnauthenticated));
  }
}

TEST(CredentialsTest, AStaleRequestIsRefusedAndOnlyItsSenderLearnsTheTime) {
  const Credentials caller{.secret = "correct horse battery"};
  Credentials callee = caller;
  const v1::Envelope recorded = SealedBy(caller);
  EXPECT_TRUE(callee.IsFresh(recorded));
  callee.origin += absl::Minutes(6);
  EXPECT_FALSE(callee.IsFresh(recorded));

  const std::string told = callee.TellTime(recorded);
  const absl::Duration lead = caller.LearnLead(told, "nonce").value_or(absl::ZeroDuration());
  EXPECT_TRUE(callee.IsFresh(caller.Seal("Exchange", "next", v1::Report(), lead)));
  EXPECT_FALSE(caller.LearnLead(told, "another").has_value());
  EXPECT_FALSE(caller.LearnLead(recorded.SerializeAsString(), "nonce").has_value());
  EXPECT_FALSE(
      caller.LearnLead(Credentials{.secret = "other"}.TellTime(recorded), "nonce").has_value());
}

}  // namespace
}  // namespace expertd::test
