#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_cat.h"
#include "expertd/client.h"
#include "tests/cli/expertctl.h"
#include "tests/support/daemon.h"
#include "tests/support/status.h"
#include "tests/support/workers.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr char kAwkwardName[] = "模型 \"a\"\n\x1b[2J%s";

const Json& First(const Json& object, const std::string& list) {
  return object.fields().at(list).list_value().values(0).struct_value();
}

void ExpectStatusShowsThisWorker(const Daemon& daemon) {
  const Outcome table = Expertctl("status --socket " + daemon.socket()).Wait();
  EXPECT_EQ(table.exit_code, 0) << table.err;
  EXPECT_THAT(table.out,
              AllOf(HasSubstr(R"(模型 "a"\x0a\x1b[2J%s)"), Not(HasSubstr("\x1b")),
                    HasSubstr(absl::StrCat("active  ", getpid())), HasSubstr("lane 0: barrier 0")));

  const std::vector<Json> objects =
      Expertctl("status --json", {"EXPERTD_SOCKET=" + daemon.socket()}).Wait().Objects();
  ASSERT_EQ(objects.size(), 1);
  EXPECT_EQ(Number(objects[0], "pid"), daemon.pid());
  const Json& group = First(objects[0], "groups");
  EXPECT_EQ(Text(group, "name"), kAwkwardName);
  EXPECT_EQ(Number(First(group, "ranks"), "rank"), 0);
  EXPECT_EQ(Number(First(group, "ranks"), "worker_pid"), getpid());
}

TEST(Status, ShowsALiveGroupAndKeepsItsNameText) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  RunWorkers(2, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, Group::Join({.socket = daemon->socket().c_str(),
                                                   .group = kAwkwardName,
                                                   .rank = worker.rank(),
                                                   .ranks = worker.ranks()}));
    ASSERT_OK(group.Barrier());
    if (worker.rank() == 0) ExpectStatusShowsThisWorker(*daemon);
    worker.Meet();
  });
}

TEST(Status, TellsAnIdleDaemonFromNone) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  const std::string command = "status --socket " + daemon->socket();
  const Outcome idle = Expertctl(command).Wait();
  EXPECT_EQ(idle.exit_code, 0);
  EXPECT_THAT(idle.out, HasSubstr("no groups"));

  ASSERT_OK(daemon->Stop());
  const Outcome none = Expertctl(command + " --json").Wait();
  EXPECT_EQ(none.exit_code, 3);
  EXPECT_EQ(none.out, "");
  EXPECT_THAT(none.err, HasSubstr("no daemon answers at " + daemon->socket()));
}

}  // namespace
}  // namespace expertd::test
