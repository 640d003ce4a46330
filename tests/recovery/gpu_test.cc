// Recovery of workers that replay CUDA graphs.

#include <csignal>
#include <cstdlib>

#include "kernels/host/backend.h"
#include "tests/recovery/fixture.h"
#include "tests/support/mps.h"

namespace expertd::test {
namespace {

class Gpu : public StageTest {
 protected:
  void SetUp() override {
    if (UsesMps()) GTEST_SKIP() << "skipped: no GPU without MPS";
    if (const auto gpu = Backend::Open(BackendKind::kCuda); !gpu.ok()) {
      if (std::getenv("EXPERTD_REQUIRE_GPU") != nullptr) FAIL() << gpu.status();
      GTEST_SKIP() << "skipped: no GPU: " << gpu.status().message();
    }
  }

  void KillAWorkerAndReplaceIt(StageOptions options) {
    options.backend = EXPERTD_BACKEND_CUDA;
    options.timeout = absl::Seconds(20);
    ASSERT_OK(Begin(options));
    // It is killed while its graph waits for a peer.
    rank(0)->step_limit = 0;
    ASSERT_TRUE(Soon([&] { return stage().Group(0).ranks(1).lanes(0).waited_ms() > 100; }));
    rank(1).Signal(SIGKILL);
    rank(0)->step_limit = INT64_MAX;
    ASSERT_OK(stage().AwaitSteps(Bit(1)));
    stage().Cast(1);
    ASSERT_OK(stage().AwaitSteps());
    EXPECT_EQ(Failed(), 0);
  }
};

TEST_F(Gpu, TheSameGraphsGiveFullResultsOnceAKilledWorkerIsReplaced) {
  KillAWorkerAndReplaceIt({.placement = EXPERTD_PLACEMENT_INLINE});
}

TEST_F(Gpu, SoTheyDoInTheDaemonPlacement) {
  KillAWorkerAndReplaceIt({.placement = EXPERTD_PLACEMENT_DAEMON});
}

TEST_F(Gpu, SoTheyDoAcrossDaemons) {
  KillAWorkerAndReplaceIt(
      {.nodes = 2, .ranks_each = 2, .cluster = {.flags = {"--transport", "fabric"}}});
}

TEST_F(Gpu, GinRebuildsItsCommunicatorForAReplacementAndForANewEngine) {
  if (std::getenv("NCCL_NET_PLUGIN") == nullptr) GTEST_SKIP() << "skipped: no NCCL_NET_PLUGIN";
  ASSERT_NO_FATAL_FAILURE(KillAWorkerAndReplaceIt({.nodes = 2,
                                                   .ranks_each = 2,
                                                   .placement = EXPERTD_PLACEMENT_DAEMON,
                                                   .cluster = {.flags = {"--transport", "gin"}}}));
  const int64_t resets = rank(3)->resets;
  const pid_t engine = stage().EnginePid(3);
  ASSERT_GT(engine, 0);
  kill(engine, SIGKILL);
  ASSERT_TRUE(Soon([&] { return rank(3)->resets > resets; }));
  ASSERT_OK(stage().AwaitSteps());
  EXPECT_EQ(Failed(), Bit(3));
}

}  // namespace
}  // namespace expertd::test
