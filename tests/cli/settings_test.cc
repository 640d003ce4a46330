// The daemon's settings file and its log.
#include "absl/strings/str_split.h"
#include "tests/cli/scene.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

Outcome Check(const std::string& file, std::vector<std::string> flags = {}) {
  flags.insert(flags.begin(), {ProgramPath("expertd"), "--check-config", "--config", file});
  return Expertctl(Expertctl::Program{flags}).Wait();
}

TEST(Settings, ComeFromAFileAsWindowsSavesItUnlessAFlagSaysOtherwise) {
  const Scratch scratch;
  const std::string file = scratch.Write(
      "expertd.toml",
      "\xEF\xBB\xBF# A comment\r\ntimeout = \"30s\" # another\r\n\r\nallow-uid = [\r\n 7,\r\n 8 "
      "]\r\n"
      "trace-dir = '/a b#c'\r\nlog-level = \"debug\"\r\nno-record = true\r\ninit = false");
  const Outcome outcome = Check(file, {"--log-level", "error"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  const std::vector<std::string> lines = absl::StrSplit(outcome.out, '\n', absl::SkipEmpty());
  EXPECT_THAT(lines,
              testing::UnorderedElementsAre(R"(--timeout "30s")", R"(--allow-uid "7")",
                                            R"(--allow-uid "8")", R"(--trace-dir "/a b#c")",
                                            R"(--log-level "error")", R"(--no-record "true")"));
}

// This text must stay as it is, whatever becomes of the flags.
TEST(Settings, OfRelease020StillLoad) {
  std::string text = R"(socket = "/run/expertd/expertd.sock"
allow-uid = [1000]
admin-uid = [0]
timeout = "30s"
park-after = "100us"
metrics = "0.0.0.0:9464"
trace-dir = "/var/lib/expertd/traces"
no-record = true
log-level = "warning"
log-format = "json"
exit-with-parent = true
drain-grace = "1m"
adopt-within = "20s"
init = true
peer-listen = "0.0.0.0:7400"
peer-advertise = "gpu-2"
peer-secret-file = "/etc/expertd/secret"
peer-cert = "/etc/expertd/node.pem"
peer-key = "/etc/expertd/node.key"
peer-ca = "/etc/expertd/ca.pem"
peer-insecure = false
node-name = "gpu-2"
rendezvous = "gpu-1:7400"
transport = "verbs"
verbs-device = "mlx5_0,mlx5_1"
verbs-port = 1
verbs-gid-index = 3
verbs-service-level = 1
verbs-traffic-class = 106
verbs-memory = "direct"
verbs-threads = 2
fabric-provider = "tcp"
fabric-domain = "eth0"
fabric-tags = "message"
fabric-memory = "bounce"
fabric-threads = 4
mlx5-depth = 512
gin-library = "libnccl.so.2"
gin-queue-depth = 64
)";
  // A build without NCCL has never had that transport's keys.
  const Outcome help = Expertctl(Expertctl::Program{{ProgramPath("expertd"), "--help"}}).Wait();
  if (help.out.find("--gin-") == std::string::npos) text.resize(text.find("gin-library"));
  const Scratch scratch;
  const Outcome outcome = Check(scratch.Write("expertd.toml", text));
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    auto [key, value] = std::pair<std::string, std::string>(absl::StrSplit(line, " = "));
    std::erase_if(value, [](char c) { return c == '"' || c == '[' || c == ']'; });
    if (value == "false") continue;
    EXPECT_THAT(outcome.out, HasSubstr(absl::StrCat("--", key, " \"", value, "\"\n")));
  }
}

TEST(Settings, AreRefusedWithTheirLineAndCause) {
  const Scratch scratch;
  for (const auto& [line, cause] : std::vector<std::pair<std::string, std::string>>{
           {"time-out = \"1s\"", "unknown key \"time-out\""},
           {"help = true", "unknown key \"help\""},
           {"\"a\\u001b\" = 1", R"(unknown key "a\x1b")"},
           {"timeout = 30", "30 is not a duration"},
           {"timeout = 30s", "TOML"},
           {"timeout = [\"1s\", \"2s\"]", "not a list"},
           {"no-record = \"yes\"", "true or false"},
           {"allow-uid = \"me\"", "me"},
           {"metrics = \"9464\"", "HOST:PORT"},
           {"metrics = \"127.0.0.1:9464s\"", "HOST:PORT"},
           {"[peers]", "\"peers\" is a table"},
           {"log-level = \"off\"", "log-level"}}) {
    const Outcome outcome =
        Check(scratch.Write("bad.toml", "log-level = \"info\"\n" + line + "\n"));
    EXPECT_EQ(outcome.exit_code, 2) << line;
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("bad.toml, line 2"), HasSubstr(cause))) << line;
  }
  EXPECT_THAT(Check(scratch.path()).err, HasSubstr("not a file"));
  EXPECT_THAT(Check(scratch.path() / "none").err, HasSubstr("No such file"));
}

TEST(Settings, OfATransportAreCheckedBeforeAnyJoin) {
  const Scratch scratch;
  const std::string good = scratch.Write("good.toml", "fabric-threads = 2\nmlx5-depth = 128\n");
  EXPECT_EQ(Check(good).exit_code, 0);
  for (const auto& [key, value] :
       std::vector<std::pair<std::string, std::string>>{{"fabric-threads", "3"},
                                                        {"fabric-tags", "both"},
                                                        {"mlx5-depth", "100"},
                                                        {"verbs-memory", "near"},
                                                        {"verbs-service-level", "16"}}) {
    const Outcome outcome = Check(scratch.Write("bad.toml", key + " = '" + value + "'\n"));
    EXPECT_EQ(outcome.exit_code, 2) << key;
    EXPECT_THAT(outcome.err, AllOf(HasSubstr(key), HasSubstr(value)));
  }
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start({"--fabric-threads", "3"}));
  ASSERT_TRUE(daemon->Logs("is listening"));
  EXPECT_THAT(daemon->Log(), testing::ContainsRegex("warning .*--fabric-threads takes"));
}

TEST(Log, IsOneJsonObjectALineWithTheGroupAsAField) {
  const Scratch scratch;
  const std::string file = scratch.Write("expertd.toml", "log-format = \"json\"\n");
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start({"--config", file}));
  RunWorkers(1, [&](Worker& worker) {
    ASSERT_OK_AND_ASSIGN(const Group group, JoinAt(*daemon, kHostileName, worker));
    EXPECT_EQ(Ask(*daemon, {"timeout", "set", kHostileName, "5s"}).exit_code, 0);
  });
  ASSERT_OK(daemon->Stop());
  EXPECT_THAT(daemon->Log(), AllOf(Not(HasSubstr("\x1b")), Not(HasSubstr("\xC2\x9B"))));
  std::vector<std::string> events;
  for (const Json& line : Outcome{.out = daemon->Log()}.Objects()) {
    EXPECT_EQ(Text(line, "level"), "info");
    EXPECT_NE(Text(line, "message"), "");
    if (!line.fields().contains("group")) continue;
    EXPECT_EQ(Text(line, "group"), kHostileName);
    events.push_back(Text(line, "event"));
  }
  EXPECT_THAT(events, testing::IsSupersetOf({"joined", "admin", "left"}));
}

}  // namespace
}  // namespace expertd::test
