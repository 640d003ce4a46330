// What a user builds and runs: the example, and programs against the installed package.

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/support/daemon.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

/// Runs a program and returns all that it printed, which a failure has as its message.
absl::StatusOr<std::string> RunProgram(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) {
    absl::StrAppend(&line, "'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "' ");
  }
  FILE* pipe = popen((line + "2>&1").c_str(), "re");
  if (pipe == nullptr) return absl::ErrnoToStatus(errno, line);
  std::string output;
  for (int byte = 0; (byte = std::fgetc(pipe)) != EOF;) output += static_cast<char>(byte);
  if (pclose(pipe) != 0) return absl::UnknownError(absl::StrCat(line, "failed:\n", output));
  return output;
}

class ClientPackage : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(daemon_, Daemon::Start());
    setenv("EXPERTD_SOCKET", daemon_->socket().c_str(), 1);
    unsetenv("EXPERTD_PLACEMENT");
  }

  static void ExpectTwoRanksPass(const std::string& worker) {
    auto second = std::async(std::launch::async, [&] { return RunProgram({worker, "1", "2"}); });
    EXPECT_EQ(RunProgram({worker, "0", "2"}).value(), "rank 0: all 4 tokens came back right\n");
    EXPECT_EQ(second.get().value(), "rank 1: all 4 tokens came back right\n");
  }

  std::unique_ptr<Daemon> daemon_;
};

TEST_F(ClientPackage, ExampleRunsWithTwoRanks) {
  ExpectTwoRanksPass(ProgramPath("example_worker"));
}

TEST_F(ClientPackage, LibraryExportsOnlyTheCInterface) {
  ASSERT_OK_AND_ASSIGN(const std::string listing,
                       RunProgram({"nm", "-D", "--defined-only", "--just-symbols", LIBRARY}));
  std::istringstream symbols(listing);
  int functions = 0;
  for (std::string symbol; symbols >> symbol;) {
    if (symbol == "EXPERTD_0") continue;
    EXPECT_TRUE(symbol.starts_with("expertd_")) << symbol;
    ++functions;
  }
  EXPECT_GT(functions, 0);
}

TEST_F(ClientPackage, ServesCAndCxxProjectsFromAMovedPrefix) {
  const std::string source = SOURCE_DIR;
  const std::string scratch = SCRATCH_DIR;
  const std::string prefix = scratch + "/moved";
  const std::string build = scratch + "/build";
  std::filesystem::remove_all(scratch);
  ASSERT_OK(RunProgram({CMAKE, "--install", BUILD_DIR, "--prefix", scratch + "/prefix"}));
  std::filesystem::rename(scratch + "/prefix", prefix);
  EXPECT_OK(RunProgram({prefix + "/bin/expertd", "--help"}));
  EXPECT_OK(RunProgram({prefix + "/bin/expertctl", "status"}));

  ASSERT_OK(
      RunProgram({CMAKE, "-S", source + "/tests/client/consumer", "-B", build, "-G", GENERATOR,
                  "-DCMAKE_PREFIX_PATH=" + prefix, "-DCMAKE_DISABLE_FIND_PACKAGE_absl=ON"}));
  ASSERT_OK(RunProgram({CMAKE, "--build", build}));
  EXPECT_EQ(RunProgram({build + "/ping"}).value(), "expertd " EXPERTD_VERSION " answered\n");

  ASSERT_OK(RunProgram({CMAKE, build, "-DCMAKE_DISABLE_FIND_PACKAGE_absl=OFF",
                        "-DEXAMPLE=" + source + "/examples/worker.cc"}));
  ASSERT_OK(RunProgram({CMAKE, "--build", build}));
  ExpectTwoRanksPass(build + "/worker");
}

}  // namespace
}  // namespace expertd::test
