#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/cli/expertctl.h"
#include "tests/support/daemon.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::ResultOf;

/// The hidden size is no multiple of 128, and the experts do not divide among the ranks.
const std::string kSmall =
    "bench --ranks 3 --hidden 264 --experts 10 --topk 3 --iterations 5 --seconds 0.2 ";

Json Succeed(const std::string& arguments, const std::vector<std::string>& environment = {}) {
  const Outcome outcome = Expertctl(arguments + " --json", environment).Wait();
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_EQ(outcome.err, "");
  const std::vector<Json> objects = outcome.Objects();
  EXPECT_EQ(objects.size(), 1);
  return objects.empty() ? Json() : objects[0];
}

TEST(Bench, VerifiesEveryWayThroughTheProduct) {
  for (const std::string layout : {"token", "expert"}) {
    for (const std::string placement : {"inline", "daemon"}) {
      for (const std::string entry : {"doorbell", "grpc"}) {
        const std::string flags = absl::StrFormat(
            "--tokens 20 --layout %s --placement %s --entry %s", layout, placement, entry);
        SCOPED_TRACE(flags);
        const Json report = Succeed(kSmall + flags);
        EXPECT_TRUE(Flag(report, "verified"));
        EXPECT_EQ(Text(report, "layout"), layout);
        EXPECT_EQ(Text(report, "placement"), placement);
        EXPECT_EQ(Text(report, "entry"), entry);
        EXPECT_EQ(Text(report, "format"), layout == "token" ? "fp8" : "cast");
        EXPECT_EQ(Text(report, "buffers"), layout == "token" ? "window" : "own");
      }
    }
  }
}

TEST(Bench, VerifiesFormatsBuffersSplitCallsAndRounds) {
  for (const char* flags :
       {"--layout token --format bf16 --buffers own --placement daemon",
        "--layout token --format cast --split", "--layout expert --format cast-pow2 --split",
        "--layout expert --format fp8 --buffers window",
        "--layout expert --buffers staged --placement daemon",
        "--layout token --buffers own --slot-bytes 32KiB --tokens 500",
        "--layout expert --slot-bytes 32768 --tokens 500"}) {
    EXPECT_TRUE(Flag(Succeed(kSmall + flags), "verified")) << flags;
  }
}

TEST(Bench, ReportsFiguresThatAgreeWithEachOther) {
  const Json report = Succeed(kSmall + "--tokens 20 --seconds 600");
  EXPECT_EQ(Text(report, "device"), "CPU");
  EXPECT_FALSE(Flag(report, "ranks_share_gpu"));
  constexpr int kRows = 3 * 20 * 3;
  EXPECT_EQ(Number(report, "rows"), kRows);
  EXPECT_EQ(Number(report, "dispatch_bytes"), kRows * (264 + 3 * 4));
  EXPECT_EQ(Number(report, "combine_bytes"), kRows * 264 * 2);
  for (const std::string figure : {"dispatch", "combine", "pair"}) {
    EXPECT_GT(Number(report, figure + "_us"), 0);
    EXPECT_GE(Number(report, figure + "_p99_us"), Number(report, figure + "_us"));
    EXPECT_EQ(Number(report, figure + "_samples"), 5);
  }
  for (const std::string figure : {"dispatch", "combine"}) {
    const double us = Number(report, figure + "_us");
    EXPECT_NEAR(Number(report, figure + "_gb_per_s"), Number(report, figure + "_bytes") / us / 1e3,
                0.002);
    const double ratio = us / Number(report, figure + "_copy_us");
    EXPECT_NEAR(Number(report, figure + "_over_copy"), ratio, ratio / 100);
  }
}

TEST(Bench, PrintsOneLineForEachTokenCount) {
  const Outcome outcome = Expertctl(kSmall + "--tokens 1 40 7 --layout token --json").Wait();
  ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  std::vector<double> tokens;
  for (const Json& report : outcome.Objects()) {
    EXPECT_TRUE(Flag(report, "verified"));
    tokens.push_back(Number(report, "tokens"));
  }
  EXPECT_THAT(tokens, testing::ElementsAre(1, 40, 7));
}

TEST(Bench, PrintsATableForPeople) {
  const Outcome outcome = Expertctl(kSmall).Wait();
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("CPU, 3 ranks"), HasSubstr("\nverified"),
                                 HasSubstr("p99 us"), HasSubstr("\ncombine ")));
}

TEST(Bench, PassesEveryTokenOfARoutingLog) {
  const std::string path = absl::StrCat(testing::TempDir(), "routing-", getpid(), ".jsonl");
  {
    std::ofstream log(path);
    log << "{\"type\": \"meta\"}\r\n";
    for (int i = 0; i < 40; ++i) log << "{\"topk_ids\": [0, 1]}\r\n";
    for (int i = 0; i < 61; ++i) log << "{\"topk_ids\": [" << 2 + i % 7 << ", 9]}\r\n";
  }
  const std::string command = "bench --hidden 64 --tokens 8 --iterations 3 --routing " + path;
  for (const char* layout : {" --layout token", " --layout expert"}) {
    const Json report = Succeed(command + layout);
    EXPECT_TRUE(Flag(report, "verified"));
    EXPECT_EQ(Number(report, "routing_tokens"), 101);
    EXPECT_EQ(Number(report, "routing_warm_up_tokens"), 40);
    EXPECT_EQ(Number(report, "experts"), 10);
    EXPECT_EQ(Number(report, "topk"), 2);
  }
  const Outcome conflict = Expertctl(command + " --experts 9").Wait();
  EXPECT_EQ(conflict.exit_code, 2);
  EXPECT_THAT(conflict.err, HasSubstr(path + ": line 42"));
  std::filesystem::remove(path);
}

TEST(Bench, FindsOneWrongBitBeforeTimingAndAfter) {
  // An operation runs 3 times before timing, then 3 times by itself, then 3 times in pairs.
  for (const std::string operation : {"dispatch", "combine"}) {
    for (const int good_calls : {0, 3, 6}) {
      SCOPED_TRACE(absl::StrCat(operation, " after ", good_calls));
      const Outcome outcome =
          Expertctl(kSmall + "--layout token --buffers own --iterations 3 --json",
                    {"LD_PRELOAD=" FLIP_BIT_LIBRARY, "ASAN_OPTIONS=verify_asan_link_order=0",
                     "FLIP_OPERATION=" + operation, absl::StrCat("FLIP_AFTER=", good_calls)})
              .Wait();
      EXPECT_EQ(outcome.exit_code, 4);
      EXPECT_THAT(outcome.err, AllOf(HasSubstr(operation), HasSubstr("rank 1")));
      const std::vector<Json> reports = outcome.Objects();
      ASSERT_EQ(reports.size(), 1);
      EXPECT_FALSE(Flag(reports[0], "verified"));
      EXPECT_FALSE(reports[0].fields().contains("dispatch_us"));
    }
  }
}

TEST(Bench, TimesAnEmptyCommand) {
  const std::string command = "bench --empty --iterations 20 ";
  const Json parked = Succeed(command + "--placement daemon --park-after-us -1");
  EXPECT_GT(Number(parked, "empty_us"), 0);
  EXPECT_FALSE(parked.fields().contains("round_trip_us"));
  const Json launch = Succeed(command + "--entry grpc");
  EXPECT_NEAR(Number(launch, "empty_over_round_trip"),
              Number(launch, "empty_us") / Number(launch, "round_trip_us"), 0.01);
}

TEST(Bench, UsesTheDaemonThatIsNamed) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  const std::string variable = "EXPERTD_SOCKET=" + daemon->socket();
  EXPECT_TRUE(Flag(Succeed(kSmall, {variable}), "verified"));
  ASSERT_OK(daemon->Stop());
  for (const Outcome& outcome : {Expertctl(kSmall, {variable}).Wait(),
                                 Expertctl(kSmall + "--socket " + daemon->socket()).Wait()}) {
    EXPECT_EQ(outcome.exit_code, 3);
    EXPECT_THAT(outcome.err, HasSubstr("no daemon answers at " + daemon->socket()));
  }
}

TEST(Bench, RefusesBadFlags) {
  for (const auto& [flags, complaint] : std::vector<std::pair<std::string, std::string>>{
           {"--layout rows", "--layout"},
           {"--ranks 73", "--ranks"},
           {"--tokens 0", "--tokens"},
           {"--hidden 100", "hidden"},
           {"--experts 4 --topk 5", "--topk 5"},
           {"--slot-bytes 1", "slot"},
           {"--empty --split", "--split"},
           {"--routing /no/such.jsonl", "/no/such.jsonl"}}) {
    const Outcome outcome = Expertctl("bench " + flags).Wait();
    EXPECT_EQ(outcome.exit_code, 2) << flags;
    EXPECT_THAT(outcome.err, HasSubstr(complaint));
    EXPECT_EQ(outcome.out, "");
  }
}

TEST(Bench, SaysWhyItCannotUseAGpu) {
  const Outcome outcome = Expertctl(kSmall + "--backend cuda", {"CUDA_VISIBLE_DEVICES="}).Wait();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.err, HasSubstr("--backend"));
}

/// A bench in the middle of runs that would take minutes.
class RunningBench : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(bench_.AwaitOutput());
    std::ifstream list(absl::StrFormat("/proc/%d/task/%d/children", bench_.pid(), bench_.pid()));
    for (pid_t child = 0; list >> child;) children_.push_back(child);
    ASSERT_EQ(children_.size(), 4) << "the daemon and three workers";
    folder_ =
        std::filesystem::read_symlink(absl::StrFormat("/proc/%d/fd/2", children_[0])).parent_path();
    ASSERT_TRUE(std::filesystem::exists(folder_ / "expertd.sock"));
  }

  void ExpectNothingLeft() {
    EXPECT_THAT(children_, Each(ResultOf([](pid_t child) { return kill(child, 0); }, -1)));
    EXPECT_FALSE(std::filesystem::exists(folder_));
  }

  static std::string ManyRuns() {
    std::string tokens = "--tokens 8";
    for (int run = 0; run < 100; ++run) tokens += ",8";
    return tokens;
  }

  Expertctl bench_{kSmall + "--iterations 1000000 " + ManyRuns()};
  std::vector<pid_t> children_;
  std::filesystem::path folder_;
};

TEST_F(RunningBench, CleansUpAfterCtrlC) {
  kill(bench_.pid(), SIGINT);
  const Outcome outcome = bench_.Wait();
  EXPECT_EQ(outcome.exit_code, 130);
  EXPECT_EQ(outcome.err, "expertctl: interrupted\n");
  ExpectNothingLeft();
}

TEST_F(RunningBench, CleansUpAfterAWorkerDies) {
  kill(children_[2], SIGKILL);
  const Outcome outcome = bench_.Wait();
  EXPECT_NE(outcome.exit_code, 0);
  EXPECT_THAT(outcome.err, HasSubstr("rank 1"));
  ExpectNothingLeft();
}

}  // namespace
}  // namespace expertd::test
