// From what kernels record to metrics, top and traces.
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <map>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/util/json_util.h"
#include "tests/cli/scene.h"
#include "tests/support/cluster.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

/// Three tokens, of which two choose the expert 3 and one chooses `third`, of 4 experts.
absl::Status Dispatch(Group& group, int third = 0, expertd_phase phase = EXPERTD_PHASE_BOTH) {
  alignas(16) static std::array<std::array<std::byte, 4096>, 3> buffers;
  const std::array<int32_t, 3> ids = {3, third, 3};
  std::array<int32_t, 4> counts;
  EXPERTD_RETURN_IF_ERROR(
      group.Dispatch({.shape = {.hidden = 16, .experts = 4, .topk = 1, .max_tokens = 3},
                      .launch = {.phase = phase},
                      .tokens = 3,
                      .capacity = 6,
                      .x = buffers[0].data(),
                      .ids = ids.data(),
                      .handle = buffers[1].data(),
                      .out = buffers[2].data(),
                      .expert_counts = counts.data()}));
  return group.Quiet();
}

/// By name and labels, as they are written.
std::map<std::string, double> Scrape(const Daemon& daemon) {
  const std::string address = Text(AskJson(daemon, {"status"}), "metrics_address");
  const sockaddr_in to = {.sin_family = AF_INET,
                          .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                          .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const Fd connection(socket(AF_INET, SOCK_STREAM, 0));
  EXPECT_EQ(connect(connection.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to), 0);
  const std::string request = "GET /metrics HTTP/1.0\r\n\r\n";
  EXPECT_EQ(write(connection.get(), request.data(), request.size()), std::ssize(request));
  std::string reply;
  std::array<char, 4096> piece;
  for (ssize_t bytes; (bytes = read(connection.get(), piece.data(), piece.size())) > 0;) {
    reply.append(piece.data(), bytes);
  }
  std::map<std::string, double> series;
  const std::string body = reply.substr(reply.find("\r\n\r\n") + 4);
  for (const absl::string_view line : absl::StrSplit(body, '\n', absl::SkipEmpty())) {
    if (line[0] == '#' || absl::StartsWith(line, "exposer_")) continue;
    const size_t gap = line.rfind(' ');
    EXPECT_TRUE(absl::StartsWith(line, "expertd_") &&
                absl::SimpleAtod(line.substr(gap + 1), &series[std::string(line.substr(0, gap))]))
        << line;
  }
  return series;
}

/// The slices of each process, by its name.
std::map<std::string, std::vector<Json>> ReadTrace(const std::filesystem::path& file) {
  std::stringstream text;
  text << std::ifstream(file).rdbuf();
  Json trace;
  EXPECT_TRUE(google::protobuf::util::JsonStringToMessage(text.str(), &trace).ok());
  std::map<double, std::string> names;
  std::map<std::string, std::vector<Json>> slices;
  for (const Json& event : List(trace, "traceEvents")) {
    if (Text(event, "name") == "process_name") {
      names[Number(event, "pid")] = Text(event.fields().at("args").struct_value(), "name");
    }
    if (Text(event, "ph") == "X") slices[names.at(Number(event, "pid"))].push_back(event);
  }
  return slices;
}

double Sequence(const Json& slice) {
  return Number(slice.fields().at("args").struct_value(), "sequence");
}

TEST(Metrics, CountExactlyAndKeepANameText) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start({"--metrics", "127.0.0.1:0"}));
  RunWorkers(2, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(*daemon, kHostileName, worker));
    for (int i = 0; i < 4; ++i) ASSERT_OK(Dispatch(group));
    ASSERT_OK(Dispatch(group, 0, EXPERTD_PHASE_SEND));
    ASSERT_OK(Dispatch(group, 0, EXPERTD_PHASE_RECEIVE));
    EXPECT_FALSE(Dispatch(group, /*third=*/4).ok());
    if (worker.rank() == 1) {
      EXPECT_TRUE(Eventually([&] { return Ask(*daemon, {"why", kHostileName}).exit_code == 5; }));
      absl::SleepFor(absl::Milliseconds(500));
    }
    ASSERT_OK(group.Barrier());
    worker.Meet();
    if (worker.rank() == 0) {
      const std::map<std::string, double> series = Scrape(*daemon);
      const auto value = [&](const std::string& name, const std::string& labels) {
        const auto found = series.find(absl::StrCat(
            "expertd_", name, "{group=\"../模型 \\\"a\\\"\\\\\\n\x1b[2J\xC2\x9B%s\"", labels, "}"));
        return found == series.end() ? -1 : found->second;
      };
      const std::string dispatches = R"(,rank="1",operation="dispatch")";
      EXPECT_EQ(value("operations_total", dispatches), 6);
      EXPECT_EQ(value("operation_failures_total", dispatches), 1);
      EXPECT_EQ(value("tokens_total", dispatches), 18);
      EXPECT_EQ(value("expert_tokens_total", R"(,expert="0")"), 10);
      EXPECT_EQ(value("expert_tokens_total", R"(,expert="2")"), 0);
      EXPECT_EQ(value("expert_tokens_total", R"(,expert="3")"), 20);
      // A wait counts up to its last poll in vain, and a busy host may put off the next one.
      EXPECT_GE(value("peer_wait_seconds_total", R"(,rank="0",peer="1")"), 0.25);
      EXPECT_GE(value("operation_seconds", R"(,rank="0",operation="barrier",quantile="1")"), 0.5);
      EXPECT_EQ(value("group_ranks", R"(,state="active")"), 2);
    }
    worker.Meet();
  });
  EXPECT_TRUE(Eventually([&] { return Scrape(*daemon).size() == 5; })) << "series outlive a group";
}

TEST(Metrics, CountBytesOnLinksAndOutlastAReset) {
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Start(2, {.flags = {"--metrics", "127.0.0.1:0"}}));
  RunWorkers(2, [&](Worker& worker) {
    const Daemon& daemon = cluster->node(worker.rank());
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(daemon, "g", worker, {.transport = "fabric"}));
    const std::string rank = absl::StrCat(R"({group="g",rank=")", worker.rank(), "\"");
    const std::string link = absl::StrCat("expertd_link_bytes_total", rank, ",peer=\"",
                                          1 - worker.rank(), R"(",transport="fabric"})");
    ASSERT_OK(Dispatch(group));
    worker.Meet();
    const double once = Scrape(daemon)[link];
    EXPECT_GT(once, 32);
    ASSERT_OK(group.Reset());
    for (int i = 0; i < 2; ++i) ASSERT_OK(Dispatch(group));
    worker.Meet();
    std::map<std::string, double> series = Scrape(daemon);
    EXPECT_EQ(series[link], 3 * once);
    EXPECT_EQ(series["expertd_operations_total" + rank + R"(,operation="dispatch"})"], 3);
    EXPECT_EQ(series[R"(expertd_resets_total{group="g"})"], 1);
    worker.Meet();
  });
}

TEST(Metrics, AreServedOnlyWhenAskedFor) {
  ASSERT_OK_AND_ASSIGN(const auto quiet, Daemon::Start());
  EXPECT_EQ(Text(AskJson(*quiet, {"status"}), "metrics_address"), "");
  ASSERT_OK_AND_ASSIGN(const auto serving, Daemon::Start({"--metrics", "127.0.0.1:0"}));
  const std::string taken = Text(AskJson(*serving, {"status"}), "metrics_address");
  const Scratch scratch;
  const Outcome second = Expertctl(Expertctl::Program{{ProgramPath("expertd"), "--socket",
                                                       scratch.path() / "s", "--metrics", taken}})
                             .Wait();
  EXPECT_EQ(second.exit_code, 1);
  EXPECT_THAT(second.err, HasSubstr("cannot serve --metrics at " + taken));
}

TEST(Top, AnswersWithAStoppedEngineAndWithoutRecords) {
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start({"--no-record"}));
  RunWorkers(1, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(*daemon, kHostileName, worker));
    ASSERT_OK(Dispatch(group));
    const std::vector<std::string> top = {"top", "--count=1", "--interval=1ms"};
    const auto row = [&] {
      return List(List(AskJson(*daemon, top), "groups").at(0), "rows").at(0);
    };
    EXPECT_EQ(Text(row(), "operation"), "");

    const Json rank = List(List(AskJson(*daemon, {"status"}), "groups").at(0), "ranks").at(0);
    const auto engine = static_cast<pid_t>(Number(rank, "engine_pid"));
    ASSERT_GT(engine, 0);
    kill(engine, SIGSTOP);
    EXPECT_THAT(Ask(*daemon, top).out,
                AllOf(HasSubstr("its engine does not answer"), Not(HasSubstr("\x1b"))));
    kill(engine, SIGCONT);
  });
}

TEST(Trace, HasTheLastThousandsOfOperationsInOrder) {
  constexpr int kOperations = 4200;
  const Scratch scratch;
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start());
  RunWorkers(1, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(*daemon, kHostileName, worker));
    for (int i = 0; i < kOperations; ++i) ASSERT_OK(group.Barrier());
    const std::string file = scratch.path() / "trace.json";
    EXPECT_EQ(Ask(*daemon, {"trace", "none", "-o", file}).exit_code, 2);
    EXPECT_FALSE(std::filesystem::exists(file));
    const Json report = AskJson(*daemon, {"trace", kHostileName, "-o", file});
    EXPECT_EQ(Number(report, "bytes"), std::filesystem::file_size(file));

    const std::vector<Json> slices = ReadTrace(file)[kHostileName + ": rank 0"];
    ASSERT_EQ(slices.size(), 4095);
    EXPECT_EQ(Sequence(slices.back()), kOperations - 1);
    for (size_t i = 1; i < slices.size(); ++i) {
      ASSERT_EQ(Sequence(slices[i]), Sequence(slices[i - 1]) + 1);
      ASSERT_GE(Number(slices[i], "ts") + 1e-6,
                Number(slices[i - 1], "ts") + Number(slices[i - 1], "dur"));
    }
  });
}

TEST(Trace, IsWrittenOnAFailureEvenIfAllRanksThenLeave) {
  const Scratch scratch;
  const std::filesystem::path folder = scratch.path() / "traces";
  std::filesystem::create_directory(folder);
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start({"--trace-dir", folder}));
  const std::string foreign = scratch.Write("traces/notes", "");
  for (int i = 0; i < 16; ++i) scratch.Write(absl::StrCat("traces/expertd-trace-0", i), "");
  RunWorkers(2, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(Group group, JoinAt(*daemon, kHostileName, worker));
    ASSERT_OK(Dispatch(group));
    EXPECT_FALSE(Dispatch(group, /*third=*/4).ok());
    worker.Meet();
  });
  ASSERT_TRUE(Eventually([&] { return !std::filesystem::exists(folder / "expertd-trace-00"); }));
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".json") files.push_back(entry.path());
  }
  ASSERT_EQ(files.size(), 1);
  EXPECT_THAT(files[0].filename().string(),
              testing::MatchesRegex("expertd-trace-[0-9T.]+Z-%2E%2E%2F[%0-9A-Za-z]+\\.json"));
  EXPECT_TRUE(std::filesystem::exists(foreign));
  const auto trace = ReadTrace(files[0]);
  ASSERT_EQ(trace.size(), 2);
  for (const auto& [name, slices] : trace) {
    ASSERT_EQ(slices.size(), 2) << name;
    EXPECT_EQ(Text(slices[0], "name"), "dispatch");
    EXPECT_EQ(Text(slices[1], "name"), "failed dispatch");
  }
}

}  // namespace
}  // namespace expertd::test
