#include "daemon/supervisor/joining/memory_limit.h"

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "kernels/abi/limits.h"
#include "tests/daemon/fixture.h"

namespace expertd::test {
namespace {

namespace fs = std::filesystem;

/// A made-up /proc and /sys, of a machine with 1 GiB.
class MemoryLimitTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
    Put("/proc/meminfo", "MemTotal:        1048576 kB\nMemFree: 5 kB");
  }
  void TearDown() override { fs::remove_all(root_); }

  void Put(const std::string& name, const std::string& text) const {
    fs::create_directories(fs::path(root_ + name).parent_path());
    std::ofstream(root_ + name) << text << '\n';
  }
  uint64_t Limit() const { return FindMemoryLimit(root_).value().bytes; }

  std::string root_ = "/tmp/expertd-XXXXXX";
};

TEST_F(MemoryLimitTest, IsTheLeastOfTheMachineAndEachControlGroupAbove) {
  EXPECT_EQ(Limit(), 1 << 30);
  Put("/proc/self/cgroup", "0::/jobs/7");
  Put("/proc/self/mountinfo", "30 24 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  Put("/cg/jobs/7/memory.max", "max");
  Put("/cg/jobs/8/memory.max", "1");
  EXPECT_EQ(Limit(), 1 << 30);
  Put("/cg/jobs/memory.max", "5000");
  EXPECT_EQ(Limit(), 5000);
  Put("/cg/jobs/7/memory.max", "4000");
  EXPECT_EQ(Limit(), 4000);
  EXPECT_FALSE(FindMemoryLimit(root_ + "/nothing").has_value());
}

TEST_F(MemoryLimitTest, IsFoundInAContainerUnderTheFirstVersionOfControlGroups) {
  Put("/proc/self/cgroup", "5:cpu:/\n4:memory:/docker/a1\n0::/");
  Put("/proc/self/mountinfo",
      "39 36 0:35 / /cg/cpu ro - cgroup cgroup rw,cpu\n"
      "40 36 0:36 /docker/a1 /cg/memory ro - cgroup cgroup rw,memory");
  Put("/cg/memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(Limit(), 1 << 30);
  Put("/cg/memory/memory.limit_in_bytes", "7000");
  EXPECT_EQ(Limit(), 7000);
}

class WindowSizeTest : public DaemonTest {
 protected:
  void SetUp() override {
    const uint64_t bytes = FindMemoryLimit().value().bytes / 3 * 2;
    if (bytes > kMaxHeapBytes) GTEST_SKIP() << "no heap is large enough for this machine";
    max_ = absl::StrCat("heap_bytes: ", bytes);
    Restart({"--peer-listen", "127.0.0.1:0", "--peer-insecure"});
  }

  /// Asks for a window of two thirds of the memory.
  std::string max_;
};

TEST_F(WindowSizeTest, TheFirstRankIsRefusedIfAllTogetherCannotFit) {
  EXPECT_TRUE(Fails(Join(JoinOf("g", 0, 2, max_)), Code::kResourceExhausted,
                    {"\"g\"", "(2 of ", "MiB", "`heap_bytes`"}));
  EXPECT_OK(Join(JoinOf("g", 0, 1, max_)));
}

TEST_F(WindowSizeTest, WithARendezvousTheRanksOfTheNodeCount) {
  const std::string text = max_ + " rendezvous: 'self'";
  auto other = StartJoin(JoinOf("g", 1, 2, text));
  const absl::Status first = Join(JoinOf("g", 0, 2, text)).status();
  const absl::Status second = other.get().status();
  EXPECT_TRUE(Fails(first, Code::kResourceExhausted, {"(2 of "}));
  EXPECT_TRUE(Fails(second, Code::kResourceExhausted, {"(2 of "}));
}

}  // namespace
}  // namespace expertd::test
