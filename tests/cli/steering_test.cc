// why, health, doctor, completion, and the commands that change things.
#include <map>

#include "tests/cli/scene.h"
#include "tests/support/cluster.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

absl::Status Barrier(Group& group) {
  EXPERTD_RETURN_IF_ERROR(group.Barrier());
  return group.Quiet();
}

TEST(Why, NamesTheRankOnAnotherNodeAndANewTimeoutEndsTheWait) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Start(2));
  RunWorkers(2, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(cluster->node(worker.rank()), kHostileName, worker));
    ASSERT_OK(Barrier(group));
    const Daemon& daemon = cluster->node(1);
    if (worker.rank() == 1) {
      EXPECT_TRUE(Eventually([&] { return Ask(daemon, {"why", kHostileName}).exit_code == 0; }));
    }
    worker.Meet();
    if (worker.rank() == 0) {
      EXPECT_TRUE(Fails(Barrier(group), {"rank 1"}));
    } else {
      Outcome why;
      EXPECT_TRUE(Eventually([&] {
        why = Ask(daemon, {"why", kHostileName});
        return why.out.find("at fault") != std::string::npos;
      }));
      EXPECT_EQ(why.exit_code, 5);
      EXPECT_THAT(why.out, AllOf(ContainsRegex("0 \\(node0\\) +1 \\(node1\\) +barrier 1 .*fabric"),
                                 HasSubstr("at fault: rank 1"), Not(HasSubstr("\x1b"))));
      EXPECT_THAT(Ask(daemon, {"status"}).out,
                  AllOf(HasSubstr("transport fabric: "), HasSubstr("node node0 at 127.0.0.1:"),
                        Not(HasSubstr("\x1b"))));
      EXPECT_EQ(Number(List(AskJson(daemon, {"timeout", "get"}), "groups").at(0), "timeout_ms"),
                100'000);
      EXPECT_EQ(Ask(daemon, {"timeout", "set", kHostileName, "250ms"}).exit_code, 0);
    }
    worker.Meet();
    if (worker.rank() == 0) {
      EXPECT_THAT(Ask(cluster->node(0), {"timeout", "get"}).out, HasSubstr(" 250ms\n"));
      EXPECT_EQ(Ask(cluster->node(0), {"health"}).exit_code, 0);
      EXPECT_FALSE(Flag(AskJson(cluster->node(0), {"health", "--groups"}, 5), "healthy"));
    }
    worker.Meet();
  });
}

TEST(Mask, FreesTheOthersAndHoldsUntilItIsLifted) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  RunWorkers(2, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group,
                         JoinAt(*daemon, "g", worker, {.policy = EXPERTD_POLICY_MASK}));
    if (worker.rank() == 0) {
      EXPECT_OK(Barrier(group));
    } else {
      EXPECT_EQ(Ask(*daemon, {"mask", "g", "2"}).exit_code, 2);
      EXPECT_EQ(Ask(*daemon, {"mask", "g", "1"}).out, "masked ranks of group \"g\": 1\n");
      EXPECT_THAT(Ask(*daemon, {"status"}).out, AllOf(HasSubstr("masked"), HasSubstr("operator")));
    }
    worker.Meet();
    if (worker.rank() == 1) {
      EXPECT_FALSE(Barrier(group).ok());
      EXPECT_EQ(Ask(*daemon, {"unmask", "g", "1"}).exit_code, 0);
    }
    worker.Meet();
    ASSERT_OK(group.Reset(60'000));
    EXPECT_OK(Barrier(group));
    EXPECT_EQ(Ask(*daemon, {"health", "--groups"}).out, "healthy\n");
    worker.Meet();
  });
}

TEST(Drain, RefusesJoinsAndWaitsForGroups) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  RunWorkers(1, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(*daemon, "g", worker));
    EXPECT_TRUE(Flag(AskJson(*daemon, {"drain", "--for", "10ms"}, 5), "draining"));
    EXPECT_EQ(Ask(*daemon, {"health"}).exit_code, 5);
    EXPECT_EQ(Ask(*daemon, {"health", "--live"}).exit_code, 0);
    EXPECT_TRUE(Fails(JoinAt(*daemon, "h", worker, {.timeout_ms = 2000}), {"drain"}));
    EXPECT_OK(Barrier(group));

    Expertctl waiting("drain --for 60s --socket " + daemon->socket());
    EXPECT_OK(group.Leave());
    EXPECT_EQ(waiting.Wait().exit_code, 0);
    EXPECT_FALSE(Flag(AskJson(*daemon, {"drain", "--cancel"}), "draining"));
    EXPECT_OK(JoinAt(*daemon, "h", worker));
  });
  ASSERT_OK(daemon->Stop());
  EXPECT_EQ(Ask(*daemon, {"health", "--live"}).exit_code, 3);
}

TEST(Privilege, AWorkerMayLookButNotChange) {
  ASSERT_OK_AND_ASSIGN(const auto daemon,
                       Daemon::Start({"--admin-uid", absl::StrCat(geteuid() + 1)}));
  RunWorkers(1, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group,
                         JoinAt(*daemon, "g", worker, {.policy = EXPERTD_POLICY_MASK}));
    for (const std::vector<std::string>& change : std::vector<std::vector<std::string>>{
             {"drain"}, {"mask", "g", "0"}, {"unmask", "g", "0"}, {"timeout", "set", "g", "1s"}}) {
      const Outcome outcome = Ask(*daemon, change);
      EXPECT_EQ(outcome.exit_code, 1) << change[0];
      EXPECT_THAT(outcome.err, HasSubstr("--admin-uid"));
    }
    EXPECT_EQ(Ask(*daemon, {"health", "--groups"}).exit_code, 0);
    EXPECT_THAT(Ask(*daemon, {"timeout", "get", "g"}).out, HasSubstr("1m40s"));
    EXPECT_OK(Barrier(group));
  });
  EXPECT_TRUE(daemon->Logs("asked to drain: uid"));
}

TEST(Doctor, MakesARoundTripAndGivesARemedyForEachFault) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  EXPECT_THAT(Ask(*daemon, {"doctor", "--backend", "cpu"}).out,
              AllOf(ContainsRegex("ok +round trip .* through the daemon"),
                    ContainsRegex("ok +transport fabric")));
  EXPECT_TRUE(daemon->Logs("bench-"));

  ASSERT_OK(daemon->Stop());
  const Outcome blind = Expertctl("doctor --backend cuda --json --socket " + daemon->socket(),
                                  {"CUDA_VISIBLE_DEVICES="})
                            .Wait();
  EXPECT_EQ(blind.exit_code, 5);
  std::map<std::string, std::string> results;
  for (const Json& finding : List(blind.Objects().at(0), "findings")) {
    const std::string result = results[Text(finding, "check")] = Text(finding, "result");
    if (result == "failed" || result == "warning") {
      EXPECT_NE(Text(finding, "remedy"), "");
    }
  }
  EXPECT_EQ(results["driver"], "failed");
  EXPECT_EQ(results["daemon"], "warning");
}

TEST(Completion, OffersCommandsFlagsChoicesAndOnlyHarmlessNames) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  RunWorkers(1, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(const Group plain, JoinAt(*daemon, "decode", worker));
    ASSERT_OK_AND_ASSIGN(const Group hostile, JoinAt(*daemon, "d $(reboot)", worker));
    // The words before the cursor follow the script.
    const auto offers = [&](std::vector<std::string> words) {
      words.insert(words.begin(),
                   {"bash", "-c", R"sh(PATH=${0%/*}:$PATH; eval "$("$0" completion bash)"
          COMP_WORDS=(expertctl "$@") COMP_CWORD=$#; _expertctl; echo "${COMPREPLY[*]}")sh",
                    ProgramPath("expertctl")});
      return Expertctl(Expertctl::Program{words}).Wait().out;
    };
    EXPECT_EQ(offers({"t"}), "top trace timeout\n");
    EXPECT_EQ(offers({"timeout", ""}), "get set\n");
    EXPECT_EQ(offers({"drain", "--c"}), "--cancel\n");
    EXPECT_EQ(offers({"bench", "--json", "--policy", ""}), "fail mask\n");
    EXPECT_EQ(offers({"mask", "--socket", daemon->socket(), "d"}), "decode\n");
    EXPECT_EQ(offers({"mask", "--socket", daemon->socket(), "decode", ""}), "\n");
  });
}

}  // namespace
}  // namespace expertd::test
