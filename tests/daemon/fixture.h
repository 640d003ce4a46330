#pragma once

#include <google/protobuf/text_format.h>

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "tests/daemon/stub.h"
#include "tests/support/daemon.h"
#include "tests/support/eventually.h"
#include "tests/support/status.h"

namespace expertd::test {

using Code = absl::StatusCode;

/// Sets the fields of `message` that `text` names, in Protobuf's text format.
template <class Message>
Message With(const std::string& text, Message message = {}) {
  EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(text, &message)) << text;
  return message;
}

/// The inverse of With(). DebugString() is no substitute, as newer Protobuf makes it unparsable.
inline std::string TextOf(const google::protobuf::Message& message) {
  std::string text;
  EXPECT_TRUE(google::protobuf::TextFormat::PrintToString(message, &text));
  return text;
}

/// A request for small CPU windows, changed by `text`.
v1::JoinRequest JoinOf(const std::string& group, int rank, int ranks, const std::string& text = "");

/// A membership over a connection of its own.
struct Rank {
  std::unique_ptr<Stub> stub;
  v1::JoinResponse joined;

  /// Makes the call that `Request` belongs to, with this rank's session.
  template <class Request>
  auto Call(const std::string& text = "") const {
    auto request = With<Request>(text);
    request.set_session(joined.session());
    return stub->Call(request);
  }
};

class DaemonTest : public testing::Test {
 protected:
  void SetUp() override { Restart({}); }
  void TearDown() override;

  void Restart(const std::vector<std::string>& flags);
  const std::string& socket() const { return daemon_->socket(); }

  absl::StatusOr<Rank> Join(const v1::JoinRequest& request) const;
  std::future<absl::StatusOr<Rank>> StartJoin(const v1::JoinRequest& request) const;
  absl::StatusOr<std::vector<Rank>> JoinAll(const std::string& group, int ranks,
                                            const std::string& text = "") const;

  v1::StatusResponse Status() const;
  /// Empty where the group does not exist.
  v1::RankStatus StatusOfRank(const std::string& group, int rank) const;
  bool Reaches(const std::string& group, int rank, v1::RankState state) const;

  /// Whether a barrier of all `ranks` succeeds.
  static testing::AssertionResult Meet(const std::vector<Rank>& ranks);

  std::unique_ptr<Daemon> daemon_;
};

/// Runs each test with both placements.
class PlacedTest : public DaemonTest, public testing::WithParamInterface<const char*> {
 protected:
  static std::string Placed(const std::string& text = "") {
    return std::string("placement: PLACEMENT_") + GetParam() + " " + text;
  }
};

#define EXPERTD_IN_BOTH_PLACEMENTS(suite)                                         \
  INSTANTIATE_TEST_SUITE_P(Placement, suite, testing::Values("INLINE", "DAEMON"), \
                           [](const auto& test) { return test.param; })

}  // namespace expertd::test
