#include "tests/daemon/fixture.h"

#include "absl/time/clock.h"

namespace expertd::test {

v1::JoinRequest JoinOf(const std::string& group, int rank, int ranks, const std::string& text) {
  auto request = With<v1::JoinRequest>("slot_bytes: 65536 heap_bytes: 8388608 timeout_ms: 30000");
  request.set_group(group);
  request.set_rank(rank);
  request.set_ranks(ranks);
  return With(text, request);
}

void DaemonTest::TearDown() {
  if (daemon_ == nullptr) return;
  if (daemon_->pid() > 0) {
    EXPECT_OK(daemon_->Stop());
  }
  if (HasFailure()) ADD_FAILURE() << "the daemon's log:\n" << daemon_->Log();
}

void DaemonTest::Restart(const std::vector<std::string>& flags) {
  ASSERT_OK_AND_ASSIGN(daemon_, Daemon::Start(flags));
}

absl::StatusOr<Rank> DaemonTest::Join(const v1::JoinRequest& request) const {
  Rank rank{std::make_unique<Stub>(socket())};
  EXPERTD_ASSIGN_OR_RETURN(rank.joined, rank.stub->Call(request));
  return rank;
}

std::future<absl::StatusOr<Rank>> DaemonTest::StartJoin(const v1::JoinRequest& request) const {
  return std::async(std::launch::async, [this, request] { return Join(request); });
}

absl::StatusOr<std::vector<Rank>> DaemonTest::JoinAll(const std::string& group, int ranks,
                                                      const std::string& text) const {
  std::vector<std::future<absl::StatusOr<Rank>>> joins(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    joins[rank] = StartJoin(JoinOf(group, rank, ranks, text));
  std::vector<Rank> joined;
  for (auto& join : joins) {
    EXPERTD_ASSIGN_OR_RETURN(joined.emplace_back(), join.get());
  }
  return joined;
}

v1::StatusResponse DaemonTest::Status() const {
  const auto status = Stub(socket()).Call(v1::StatusRequest());
  EXPECT_OK(status);
  return status.value_or(v1::StatusResponse());
}

v1::RankStatus DaemonTest::StatusOfRank(const std::string& group, int rank) const {
  const v1::StatusResponse status = Status();
  for (const v1::GroupStatus& found : status.groups()) {
    if (found.name() == group) return found.ranks(rank);
  }
  return {};
}

bool DaemonTest::Reaches(const std::string& group, int rank, v1::RankState state) const {
  return Eventually([&] { return StatusOfRank(group, rank).state() == state; });
}

testing::AssertionResult DaemonTest::Meet(const std::vector<Rank>& ranks) {
  for (const Rank& rank : ranks) {
    const auto queued = rank.Call<v1::LaunchRequest>("command { operation: OPERATION_BARRIER }");
    if (!queued.ok()) return IsOk(queued.status());
  }
  for (const Rank& rank : ranks) {
    const auto quiet = rank.Call<v1::QuietRequest>();
    if (!quiet.ok()) return IsOk(quiet.status());
    if (quiet->has_failure()) return testing::AssertionFailure() << quiet->failure().message();
  }
  return testing::AssertionSuccess();
}

}  // namespace expertd::test
