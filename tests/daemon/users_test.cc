// Whose workers may take ranks in one group.

#include <unistd.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"
#include "tests/support/cluster.h"

namespace expertd::test {
namespace {

constexpr char kOther[] = "54321";

class UsersTest : public DaemonTest {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "skipped: only root can act as another user";
    Restart(Flags());
  }
  void TearDown() override {
    if (daemon_ != nullptr) DaemonTest::TearDown();
  }

  static std::vector<std::string> Flags() { return {"--allow-uid", "0", "--allow-uid", kOther}; }

  /// A worker of the other user's.
  static std::unique_ptr<Program> Stranger(const std::string& socket, const v1::JoinRequest& join) {
    std::filesystem::permissions(std::filesystem::path(socket).parent_path(),
                                 std::filesystem::perms::others_exec,
                                 std::filesystem::perm_options::add);
    return std::make_unique<Program>(
        std::vector<std::string>{ProgramPath("idle_worker"), socket, TextOf(join), kOther});
  }

  static testing::AssertionResult Says(const Program& worker, const char* words) {
    const bool spoke = Eventually([&] { return absl::StrContains(worker.Output(), "\n"); });
    if (spoke && absl::StrContains(worker.Output(), words)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << worker.Output();
  }
};

constexpr char kRefusal[] = "belongs to uid 0, so a worker of uid 54321 cannot take its rank 1";

TEST_F(UsersTest, AnotherUserGetsNoRankOfAGroupThatFormsOrThatHasLostAWorker) {
  auto first = StartJoin(JoinOf("g", 0, 2));
  ASSERT_TRUE(Reaches("g", 0, v1::RANK_STATE_JOINING));
  EXPECT_TRUE(Says(*Stranger(socket(), JoinOf("g", 1, 2)), kRefusal));
  ASSERT_OK_AND_ASSIGN(const Rank second, Join(JoinOf("g", 1, 2)));
  ASSERT_OK_AND_ASSIGN(const Rank rank, first.get());
  EXPECT_TRUE(Says(*Stranger(socket(), JoinOf("g", 1, 2)), kRefusal));

  ASSERT_OK(second.Call<v1::LeaveRequest>());
  // It waits, as the group may end and leave it the name.
  EXPECT_TRUE(Says(*Stranger(socket(), JoinOf("g", 1, 2, "timeout_ms: 200")), kRefusal));
  EXPECT_EQ(StatusOfRank("g", 1).state(), v1::RANK_STATE_LEFT);
}

TEST_F(UsersTest, NorDoesItByWayOfAnotherDaemon) {
  std::vector<std::string> flags = Flags();
  flags.insert(flags.end(), {"--log-level", "debug"});
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Start(2, {.flags = flags}));
  const Program first(
      {ProgramPath("idle_worker"), cluster->node(0).socket(), TextOf(JoinOf("g", 0, 2))});
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(cluster->Log(), "is claimed by"); }));
  EXPECT_TRUE(Says(*Stranger(cluster->node(1).socket(), JoinOf("g", 1, 2)), kRefusal));
}

TEST_F(UsersTest, UnlessTheOperatorLetsUsersMix) {
  std::vector<std::string> flags = Flags();
  flags.emplace_back("--mix-users");
  Restart(flags);
  const auto stranger = Stranger(socket(), JoinOf("g", 1, 2));
  ASSERT_OK_AND_ASSIGN(const Rank rank, Join(JoinOf("g", 0, 2)));
  EXPECT_TRUE(Says(*stranger, "join: OK"));
  EXPECT_EQ(StatusOfRank("g", 1).worker_uid(), 54321);
}

TEST_F(UsersTest, AJoinBelongsToItsOwnConnectionAndNotToALaterOne) {
  Stub earlier(socket());
  ASSERT_OK(earlier.Call(v1::StatusRequest()));
  const auto stranger = Stranger(socket(), JoinOf("theirs", 0, 1));
  ASSERT_TRUE(Says(*stranger, "join: OK"));
  ASSERT_OK(earlier.Call(JoinOf("ours", 0, 1)));
  EXPECT_EQ(StatusOfRank("theirs", 0).worker_uid(), 54321);
  EXPECT_EQ(StatusOfRank("ours", 0).worker_uid(), 0);
  EXPECT_EQ(StatusOfRank("ours", 0).worker_pid(), getpid());
}

}  // namespace
}  // namespace expertd::test
