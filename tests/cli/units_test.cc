#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <sstream>

#include "cli/bench/batches.h"
#include "cli/bench/routing_log.h"
#include "cli/bench/statistics.h"
#include "cli/text.h"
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

}  // namespace
}  // namespace expertd::cli
