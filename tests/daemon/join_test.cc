#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/abi/limits.h"
#include "proto/fd_socket.h"
#include "tests/daemon/fixture.h"

namespace expertd::test {
namespace {

using JoinTest = DaemonTest;

TEST_F(JoinTest, DescribesTheMembership) {
  Restart({"--timeout", "45s"});
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 3, "timeout_ms: 0 sms: 2"));
  const v1::JoinResponse& joined = ranks[1].joined;
  EXPECT_NE(joined.session(), ranks[0].joined.session());
  EXPECT_EQ(joined.placement(), v1::PLACEMENT_INLINE);
  EXPECT_TRUE(absl::StrContains(joined.placement_reason(), "no transport"));
  EXPECT_EQ(joined.timeout_ms(), 45000);
  EXPECT_EQ(joined.sms(), 2);
  EXPECT_EQ(joined.layout().slot_bytes(), 65536);
  EXPECT_EQ(joined.fd_token(), "");
  ASSERT_EQ(joined.worker_pids_size(), 3);
  EXPECT_EQ(joined.worker_pids(2), getpid());

  const v1::RankStatus status = StatusOfRank("g", 1);
  EXPECT_EQ(status.state(), v1::RANK_STATE_ACTIVE);
  EXPECT_EQ(status.worker_pid(), getpid());
  EXPECT_GT(status.engine_pid(), 0);
  EXPECT_EQ(status.device(), "cpu");
  EXPECT_EQ(status.entry(), v1::ENTRY_GRPC);
  EXPECT_TRUE(Fails(Stub(socket()).Call(With<v1::StatusRequest>("group: 'h'")), Code::kNotFound));
}

TEST_F(JoinTest, RefusesBadRequests) {
  const auto join = [&](const std::string& text) { return Join(JoinOf("g", 0, 1, text)); };
  EXPECT_TRUE(Fails(join("group: ''"), Code::kInvalidArgument, {"`group`"}));
  EXPECT_TRUE(Fails(Join(JoinOf(std::string(129, 'g'), 0, 1)), {"129", "128"}));
  EXPECT_TRUE(Fails(join("ranks: 0"), {"`ranks` is 0"}));
  EXPECT_TRUE(Fails(join("ranks: 1025"), {"1025", "1024"}));
  EXPECT_TRUE(Fails(join("ranks: 73"), {"73", "72", "node"}));
  EXPECT_TRUE(Fails(join("rank: 1"), {"`rank` is 1"}));
  EXPECT_TRUE(Fails(join("rank: -1"), {"`rank` is -1"}));
  EXPECT_TRUE(Fails(join("backend: 9"), {"`backend`"}));
  EXPECT_TRUE(Fails(join("placement: 9"), {"`placement`"}));
  EXPECT_TRUE(Fails(join("sms: 1000"), {"`sms` is 1000"}));
  EXPECT_TRUE(Fails(join("timeout_ms: -1"), {"`timeout_ms`"}));
  EXPECT_TRUE(Fails(join("first_sequence: 140737488355328"), {"`first_sequence`"}));
  EXPECT_TRUE(Fails(join("heap_bytes: 18446744073709551615"), {"heap_bytes"}));
  EXPECT_TRUE(Fails(join("protocol_version: 9999"), Code::kFailedPrecondition,
                    {"version 9999", absl::StrCat("has version ", kProtocolVersion)}));
  EXPECT_TRUE(Fails(join("backend: BACKEND_CUDA device: 'GPU-none'"), {}));
  EXPECT_EQ(Status().groups_size(), 0);
}

TEST_F(JoinTest, TimeoutNamesTheMissingRanks) {
  auto first = StartJoin(JoinOf("g", 0, 4));
  ASSERT_TRUE(Reaches("g", 0, v1::RANK_STATE_JOINING));
  EXPECT_TRUE(Fails(Join(JoinOf("g", 2, 4, "timeout_ms: 100")), Code::kDeadlineExceeded,
                    {"\"g\"", "100ms", ": rank 1, rank 3 have not joined"}));
  EXPECT_TRUE(Fails(Join(JoinOf("g", 1, 4, "timeout_ms: 100")),
                    {": rank 3 has not joined; rank 2 came but timed out"}));
  auto second = StartJoin(JoinOf("g", 1, 4));
  auto third = StartJoin(JoinOf("g", 2, 4));
  EXPECT_OK(Join(JoinOf("g", 3, 4)));
  EXPECT_OK(first.get());
}

TEST_F(JoinTest, ACancelledJoinFreesItsRank) {
  Stub stub(socket());
  EXPECT_TRUE(Fails(stub.Call(JoinOf("g", 0, 2, "timeout_ms: 600000"), absl::Milliseconds(300)),
                    Code::kDeadlineExceeded));
  ASSERT_TRUE(Eventually([&] { return Status().groups().empty(); }));
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinAll("g", 2));
  EXPECT_TRUE(Meet(ranks));
}

TEST_F(JoinTest, ConflictsNameBothSidesAndSpareThoseWhoWait) {
  auto first = StartJoin(JoinOf("g", 0, 2));
  ASSERT_TRUE(Reaches("g", 0, v1::RANK_STATE_JOINING));
  const auto join = [&](const std::string& text) { return Join(JoinOf("g", 1, 2, text)); };
  EXPECT_TRUE(Fails(join("rank: 0"), Code::kAlreadyExists, {"rank 0", absl::StrCat(getpid())}));
  EXPECT_TRUE(Fails(join("rank: 2 ranks: 3"), {"`ranks`", "rank 0 has 2", "rank 2 has 3"}));
  EXPECT_TRUE(Fails(join("backend: BACKEND_CUDA"), {"rank 0 has cpu", "rank 1 has cuda"}));
  EXPECT_TRUE(Fails(join("slot_bytes: 131072"), {"`slot_bytes`", "65536", "131072"}));
  EXPECT_TRUE(Fails(join("heap_bytes: 0"), {"`heap_bytes`", "8388608", "rank 1 has 0"}));
  EXPECT_TRUE(Fails(join("first_sequence: 7"), {"`first_sequence`", "rank 1 has 7"}));

  ASSERT_OK_AND_ASSIGN(const Rank one, join(""));
  ASSERT_OK_AND_ASSIGN(const Rank zero, first.get());
  EXPECT_TRUE(Fails(join(""), Code::kAlreadyExists));
}

TEST_F(JoinTest, ANameIsFreeOnceAllHaveLeft) {
  ASSERT_OK_AND_ASSIGN(const auto old, JoinAll("g", 2));
  ASSERT_OK(old[0].Call<v1::LeaveRequest>());
  EXPECT_TRUE(Fails(old[0].Call<v1::QuietRequest>(), Code::kUnauthenticated));
  EXPECT_TRUE(Fails(Join(JoinOf("g", 0, 1, "timeout_ms: 50")), Code::kDeadlineExceeded,
                    {"rank 1 (pid", "did not leave"}));

  auto next = StartJoin(JoinOf("g", 0, 1));
  EXPECT_EQ(next.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  ASSERT_OK(old[1].Call<v1::LeaveRequest>());
  ASSERT_OK_AND_ASSIGN(const Rank rank, next.get());
  ASSERT_OK(rank.Call<v1::LeaveRequest>());
  EXPECT_EQ(Status().groups_size(), 0);
}

TEST_F(JoinTest, GroupsLiveSideBySide) {
  ASSERT_OK_AND_ASSIGN(const auto decode, JoinAll("decode", 2));
  ASSERT_OK_AND_ASSIGN(const auto prefill, JoinAll("prefill", 3, "placement: PLACEMENT_DAEMON"));
  ASSERT_OK(decode[0].Call<v1::LaunchRequest>("command { operation: OPERATION_BARRIER }"));
  EXPECT_TRUE(Meet(prefill));
  for (const Rank& rank : decode) ASSERT_OK(rank.Call<v1::LeaveRequest>());
  EXPECT_TRUE(Meet(prefill));
  EXPECT_EQ(Status().groups_size(), 1);
}

TEST_F(JoinTest, AFullNodeMeets) {
  ASSERT_OK_AND_ASSIGN(
      const auto ranks,
      JoinAll("g", kMaxNodeRanks, absl::StrCat("sms: 1 protocol_version: ", kProtocolVersion)));
  EXPECT_TRUE(Meet(ranks));
  ASSERT_OK_AND_ASSIGN(const GroupFds fds, FetchGroupFds(socket(), ranks[0].joined.fd_token()));
  EXPECT_EQ(fds.windows.size(), kMaxNodeRanks);
}

}  // namespace
}  // namespace expertd::test
