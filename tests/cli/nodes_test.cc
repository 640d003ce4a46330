// The bench with several daemons.
#include "tests/cli/scene.h"
#include "tests/support/cluster.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

const std::string kBench = "bench --json --experts 20 --topk 4 --iterations 3 ";

Json Succeed(Outcome outcome) {
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  const std::vector<Json> reports = outcome.Objects();
  EXPECT_TRUE(reports.size() == 1 && Flag(reports[0], "verified")) << outcome.out;
  return reports.empty() ? Json() : reports[0];
}

// The slots are too small for a batch to go direct.
TEST(BenchOnNodes, RelaysOnePackedRowForEachTokenAndNodeEachWay) {
  for (const std::string layout : {"token", "expert"}) {
    SCOPED_TRACE(layout);
    const Json report = Succeed(
        Expertctl(
            kBench +
            "--nodes 3 --ranks 5 --transport fabric --tokens 32 --slot-bytes 200000 --layout " +
            layout)
            .Wait());
    EXPECT_EQ(Text(report, "transport"), "fabric");
    for (const char* ratio : {"dispatch_over_least", "combine_over_least"}) {
      EXPECT_NEAR(Number(report, ratio), 1.025, 0.025) << ratio;
    }
    if (layout == "token") {
      EXPECT_GT(Number(report, "provider_gb_per_s"), 0);
    }
  }
}

TEST(BenchOnNodes, SendsASmallBatchToEachRankAndNotOnlyToEachNode) {
  const std::string flags = "--nodes 2 --ranks 4 --transport fabric --tokens 32 --layout token";
  const Json report = Succeed(Expertctl(kBench + flags).Wait());
  for (const char* ratio : {"dispatch_over_least", "combine_over_least"}) {
    EXPECT_NEAR(Number(report, ratio), 1.5, 0.2) << ratio;
  }
}

TEST(BenchOnNodes, VerifiesThePolicyMask) {
  for (const char* flags : {"--nodes 1", "--nodes 2 --split"}) {
    const Json report =
        Succeed(Expertctl(kBench + "--hidden 264 --tokens 9 --policy mask " + flags).Wait());
    EXPECT_EQ(Text(report, "policy"), "mask");
  }
}

TEST(BenchOnNodes, JoinsDaemonsThatRunWithOneCommandOnEach) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Start(2));
  const auto command = [&](int node) {
    return absl::StrCat(kBench,
                        "--hidden 264 --tokens 9 --layout token --ranks 3 --nodes 2 --node ", node,
                        " --socket ", cluster->node(node).socket());
  };
  Expertctl other(command(1));
  const Json first = Succeed(Expertctl(command(0)).Wait());
  const Json second = Succeed(other.Wait());
  EXPECT_EQ(Number(first, "hosts"), 2);
  for (const char* figure : {"pair_us", "rows", "dispatch_network_bytes", "provider_gb_per_s"}) {
    EXPECT_GT(Number(first, figure), 0) << figure;
    EXPECT_EQ(Number(first, figure), Number(second, figure)) << figure;
  }
}

TEST(DoctorOnNodes, ChecksTheLinksWithOneCommandOnEach) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Start(2));
  const auto command = [&](int node) {
    return absl::StrCat("doctor --backend cpu --nodes 2 --node ", node, " --socket ",
                        cluster->node(node).socket());
  };
  Expertctl other(command(1));
  const Outcome first = Expertctl(command(0)).Wait();
  EXPECT_THAT(first.out,
              testing::AllOf(testing::ContainsRegex("ok +links +2 ranks on 2 nodes have joined"),
                             HasSubstr("rank 0: tcp on "), HasSubstr("the bare provider sends")));
  EXPECT_THAT(other.Wait().out, HasSubstr("rank 1: tcp on "));

  const Outcome lost = Expertctl("doctor --backend cpu --nodes 2 --node 2").Wait();
  EXPECT_EQ(lost.exit_code, 5);
  EXPECT_THAT(lost.out, testing::ContainsRegex("failed +links .*--node 2 needs"));
}

TEST(BenchOnNodes, RefusesWhatCannotRun) {
  for (const auto& [flags, cause] : std::vector<std::pair<std::string, std::string>>{
           {"--nodes 3 --ranks 2", "must be 3 to 216"},
           {"--nodes 2 --node 2", "--node 2 needs"},
           {"--nodes 2 --node 1", "--rendezvous"},
           {"--nodes 2 --socket /none", "one daemon is one node"},
           {"--nodes 2 --transport pigeon", "pigeon"},
           {"--daemon-flag=--pigeon", "--pigeon"}}) {
    const Outcome outcome = Expertctl(kBench + flags).Wait();
    EXPECT_EQ(outcome.exit_code, 2) << flags;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
}

}  // namespace
}  // namespace expertd::test
