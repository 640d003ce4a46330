#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <numeric>
#include <sstream>

#include "cli/bench/batches.h"
#include "cli/bench/routing_log.h"
#include "cli/bench/statistics.h"
#include "cli/common/text.h"
#include "cli/doctor/nics.h"
#include "cli/rates.h"
#include "google/protobuf/text_format.h"
#include "tests/support/status.h"

namespace expertd::cli {
namespace {

using test::Fails;
using testing::Each;
using testing::ElementsAre;
using testing::Ge;
using testing::IsEmpty;

absl::StatusOr<RoutingLog> Parse(const std::string& text, const RoutingFlags& flags = {}) {
  std::istringstream lines(text);
  return ParseRoutingLog(lines, flags);
}

TEST(RoutingLog, ReadsVllmsLogAsWindowsSavesIt) {
  ASSERT_OK_AND_ASSIGN(
      const RoutingLog log,
      Parse("\xEF\xBB\xBF"
            R"({"type": "meta", "model_id": "m", "layers_logged": [0], "top_k": 2})"
            "\r\n\r\n"
            R"({"type": "route", "req_id": "r1", "topk_ids": [3, 12], "topk_weights": [0.7, 3e-1]})"
            "\r\n  \r\n"
            R"({"topk_ids":[0.0,-1],"topk_weights":[NaN,-Infinity]})"));
  EXPECT_THAT(log.ids, ElementsAre(3, 12, 0, -1));
  EXPECT_EQ(log.topk, 2);
  EXPECT_EQ(log.experts, 13);
}

TEST(RoutingLog, TakesTheExpertCountFromTheHeaderOrTheFlag) {
  const std::string token = R"({"topk_ids": [1, 2]})";
  const std::string with_header = "{\"num_experts\": 60}\n" + token;
  ASSERT_OK_AND_ASSIGN(const RoutingLog by_header, Parse(with_header));
  EXPECT_EQ(by_header.experts, 60);
  ASSERT_OK_AND_ASSIGN(const RoutingLog by_flag, Parse(token, {.topk = 2, .experts = 64}));
  EXPECT_EQ(by_flag.experts, 64);

  EXPECT_TRUE(Fails(Parse(with_header, {.experts = 64}), {"line 1", "60", "--experts", "64"}));
  EXPECT_TRUE(Fails(Parse(token, {.experts = 2}), {"line 1", "holds 2", "--experts"}));
  EXPECT_TRUE(Fails(Parse(token, {.topk = 4}), {"line 1", "[1,2]", "--topk has 4"}));
  EXPECT_TRUE(Fails(Parse(token + "\n{\"num_experts\": 2}"), {"line 2", "expert 2"}));
}

TEST(RoutingLog, NamesTheLineTheValueAndTheCause) {
  const auto third = [](const std::string& line) {
    return Parse("{\"topk_ids\":[1,2]}\n\n" + line);
  };
  EXPECT_TRUE(Fails(third(R"({"topk_ids":[4,)"), {"line 3", "[4,", "JSON object"}));
  EXPECT_TRUE(Fails(third("[4,5]"), {"line 3", "[4,5]", "JSON object"}));
  EXPECT_TRUE(Fails(third("INFO \x1b[32mready"), {"line 3", "INFO \\x1b[32mready"}));
  EXPECT_TRUE(Fails(third(R"({"topk_ids":[4]})"), {"line 3", "[4]", "line 1 has 2"}));
  EXPECT_TRUE(Fails(third(R"({"topk_ids":[]})"), {"line 3", "[]", "1 to 32"}));
  EXPECT_TRUE(Fails(third(R"({"topk_ids":7})"), {"line 3", "`7`", "not a list"}));
  EXPECT_TRUE(Fails(third(R"({"topk_ids":[4,1.5]})"), {"line 3", "1.5", "whole number"}));
  EXPECT_TRUE(Fails(third(R"({"topk_ids":[4,"5"]})"), {"line 3", "\"5\"", "whole number"}));
  EXPECT_TRUE(Fails(third(R"({"topk_ids":[4,-2]})"), {"line 3", "-2"}));
  EXPECT_TRUE(Fails(third(R"({"topk_ids":[4,4096]})"), {"line 3", "4096", "4095"}));
  EXPECT_TRUE(Fails(third(R"({"ids":[4,5],"topk_weights":[1,1]})"), {"line 3", "no topk_ids"}));
}

TEST(RoutingLog, RefusesAFileWithoutTokens) {
  EXPECT_TRUE(Fails(Parse(R"({"type": "meta"})"), {"no line has topk_ids"}));
  EXPECT_TRUE(Fails(ReadRoutingLog("/no/such.jsonl", {}), {"/no/such.jsonl", "No such file"}));
  EXPECT_TRUE(Fails(ReadRoutingLog("/", {}), {"Is a directory"}));
}

TEST(RoutingLog, FindsTheWarmUp) {
  RoutingLog log = {.topk = 2, .experts = 4, .ids = {0, 1, 1, 0, 2, 3}};
  EXPECT_EQ(log.WarmUpTokens(), 0);
  for (int token = 0; token < 30; ++token) log.ids.insert(log.ids.begin(), {1, 0});
  EXPECT_EQ(log.WarmUpTokens(), 32);
}

/// Three ranks, and a log of 20 tokens of warm-up that is followed by experts 1 to 5.
Plan PlanWithLog() {
  RoutingLog log = {.topk = 1, .experts = 6, .ids = std::vector<int32_t>(20)};
  log.ids.insert(log.ids.end(), {1, 2, 3, 4, 5});
  return {.ranks = 3, .shape = {.hidden = 8, .experts = 6, .topk = 1}, .log = log};
}

TEST(Batches, DealTheEndOfALogUnevenly) {
  EXPECT_THAT(LoggedBatch(PlanWithLog(), 2, 22).ids,
              ElementsAre(ElementsAre(3, 4), ElementsAre(5), IsEmpty()));
}

TEST(Batches, TimeWhatFollowsTheWarmUp) {
  const Plan plan = PlanWithLog();
  EXPECT_THAT(TimedBatch(plan, 2, 0).ids,
              ElementsAre(ElementsAre(1, 2), ElementsAre(3, 4), ElementsAre(5, 1)));
  EXPECT_THAT(TimedBatch(plan, 50, kInputSets - 1).ids, Each(Each(Ge(1))));
}

TEST(Batches, DifferInRoutingAndValues) {
  const Plan plan = {.ranks = 2, .shape = {.hidden = 8, .experts = 64, .topk = 4}};
  const reference::Batch first = TimedBatch(plan, 8, 0);
  const reference::Batch second = TimedBatch(plan, 8, 1);
  EXPECT_NE(first.ids, second.ids);
  EXPECT_NE(reference::MakeInputs(first, 0).x, reference::MakeInputs(second, 0).x);
}

TEST(Statistics, TakesPercentilesByNearestRank) {
  std::vector<double> samples(200);
  std::iota(samples.rbegin(), samples.rend(), 1);
  const Summary many = Summarize(samples);
  EXPECT_EQ(many.samples, 200);
  EXPECT_EQ(many.p50, 100);
  EXPECT_EQ(many.p99, 198);
  const Summary few = Summarize({9, 1, 5});
  EXPECT_EQ(few.p50, 5);
  EXPECT_EQ(few.p99, 9);
  EXPECT_EQ(Summarize({}).samples, 0);
}

TEST(Text, EscapesControlCharactersAndNothingElse) {
  EXPECT_EQ(Printable("a\nb\x1b[2J\x7f\\"), R"(a\x0ab\x1b[2J\x7f\\)");
  EXPECT_EQ(Printable("\xC2\x9B 模型 é £"), "\\u009b 模型 é £");
}

TEST(Text, LinesUpColumnsByCharacter) {
  EXPECT_EQ(FormatTable({{"é", "b"}, {"ccc", "d"}, {"e"}}, " "), " é    b\n ccc  d\n e\n");
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(uint64_t{3} << 29), "1.5 GiB");
}

v1::ActivityResponse Reading(const std::string& text) {
  v1::ActivityResponse reading;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &reading));
  return reading;
}

TEST(Top, CountsOnlyWhatHasHappenedInTheInterval) {
  const Top top = RatesBetween(Reading(R"(uptime_us: 1000000
      ranks { group: "g" rank: 0 expert_tokens: [900, 0]
              operations { operation: OPERATION_DISPATCH successes: 100 tokens: 1000 }
              peers { rank: 1 waited_ns: 9000000000 } peers { rank: 2 put_bytes: 50 } }
      ranks { group: "g" rank: 1 operations { operation: OPERATION_DISPATCH successes: 100 } })"),
                               Reading(R"(uptime_us: 3000000
      ranks { group: "g" rank: 0 expert_tokens: [910, 30]
              operations { operation: OPERATION_DISPATCH successes: 139 failures: 1 tokens: 1400 }
              peers { rank: 1 waited_ns: 9000000001 }
              peers { rank: 2 waited_ns: 500000000 put_bytes: 250 } }
      ranks { group: "g" rank: 1 operations { operation: OPERATION_DISPATCH successes: 6 } })"));
  const Top::Group& group = top.groups(0);
  EXPECT_EQ(group.rows(0).per_second(), 20);
  EXPECT_EQ(group.rows(0).tokens_per_second(), 200);
  EXPECT_EQ(group.rows(1).per_second(), 3) << "its worker is new";
  EXPECT_EQ(group.slowest_rank(), 2);
  EXPECT_EQ(group.slowest_share(), 0.25);
  EXPECT_EQ(group.hottest(0).expert(), 1);
  EXPECT_EQ(group.hottest(0).over_mean(), 1.5);
  EXPECT_EQ(group.network_bytes_per_second(), 100);
}

TEST(Doctor, NamesThePortThatIsDownAndTheGidThatWorks) {
  const std::filesystem::path root = testing::TempDir() + "sysfs-" + std::to_string(getpid());
  const auto write = [&](const std::string& file, const std::string& line) {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << line << "\n";
  };
  const auto add_gid = [&](const std::string& nic, int index, const char* gid, const char* type) {
    write(nic + "/ports/1/gids/" + std::to_string(index), gid);
    write(nic + "/ports/1/gid_attrs/types/" + std::to_string(index), type);
  };
  for (const std::string nic : {"mlx5_0", "mlx5_1", "mlx5_2"}) {
    write(nic + "/ports/1/state", nic == "mlx5_0" ? "1: DOWN" : "4: ACTIVE");
    write(nic + "/ports/1/link_layer", "Ethernet");
    write(nic + "/ports/1/rate", "400 Gb/sec");
    add_gid(nic, 0, "fe80:0000:0000:0000:0202:c9ff:fe00:0001", "IB/RoCE v1");
    add_gid(nic, 1, "fe80:0000:0000:0000:0202:c9ff:fe00:0001", "RoCE v2");
  }
  add_gid("mlx5_1", 2, "0000:0000:0000:0000:0000:ffff:c000:0201", "IB/RoCE v1");
  add_gid("mlx5_1", 3, "0000:0000:0000:0000:0000:ffff:c000:0201", "RoCE v2");

  std::vector<std::string> lines;
  for (const Finding& finding : CheckNics({root, root / "none", 64 << 10})) {
    lines.push_back(kGradeNames[static_cast<int>(finding.grade)] + (" " + finding.detail));
    EXPECT_EQ(finding.remedy.empty(), finding.grade == Grade::kOk) << finding.detail;
  }
  std::filesystem::remove_all(root);
  using testing::StartsWith;
  EXPECT_THAT(lines, ElementsAre("warning mlx5_0 port 1 is not active (1: DOWN)",
                                 "ok mlx5_1 port 1 is active: Ethernet, 400 Gb/sec",
                                 StartsWith("ok mlx5_1 port 1 has the RoCE v2 GID 3,"),
                                 StartsWith("ok mlx5_2 port 1 is active"),
                                 "warning mlx5_2 port 1 has no routable RoCE v2 GID",
                                 StartsWith("failed " + (root / "none").string()),
                                 StartsWith("warning the limit is 64.0 KiB")));
}

TEST(Doctor, FindsTheSlowPathsOfTheTransportThatAutoTakes) {
  const std::string fabric = "fabric\twarns\tover TCP\nfabric\tworks\ttcp\n";
  const auto warning = [](const char* detail) {
    return ElementsAre(testing::AllOf(testing::Field(&Finding::grade, Grade::kWarning),
                                      testing::Field(&Finding::detail, detail)));
  };
  EXPECT_THAT(FindSlowPaths(fabric + "verbs\tfails\tdown\n"), warning("over TCP"));
  EXPECT_THAT(FindSlowPaths(fabric + "verbs\twarns\tbounced\nverbs\tworks\tmlx5_0\n"),
              warning("bounced"));
  EXPECT_TRUE(FindSlowPaths(fabric + "verbs\tworks\tmlx5_0\n").empty());
}

TEST(Doctor, WarnsOfNvlinkBetweenHosts) {
  const std::filesystem::path channels = testing::TempDir() + "imex-" + std::to_string(getpid());
  std::filesystem::create_directories(channels / "channel0");
  EXPECT_THAT(CheckNvlinkDomain(channels),
              ElementsAre(testing::Field(&Finding::grade, Grade::kWarning)));
  std::filesystem::remove_all(channels);
  EXPECT_TRUE(CheckNvlinkDomain(channels).empty());
}

}  // namespace
}  // namespace expertd::cli
