// The port and the engine's side of it, on the real NCCL.
#include <unistd.h>

#include <cstdlib>

#include "base/clock.h"
#include "daemon/transport/gin/probe.h"
#include "tests/gin/loopback/nic.h"
#include "tests/gin/rig.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

using enum Step::Kind;

/// Each of `members` sends more than a queue holds to each other one, on both lanes.
void ExchangeAmong(Rig& rig, uint32_t members, uint64_t round) {
  const uint32_t peers = members & ~(1U << rig.rank());
  for (const int lane : {0, 1}) {
    EXPECT_FALSE(rig.Do({kPut, lane, peers, kPieces, round}));
    EXPECT_FALSE(rig.Do({kRaise, lane, peers, kPieces, round}));
  }
  for (const int lane : {1, 0}) EXPECT_FALSE(rig.Do({kReceive, lane, peers, kPieces, round}));
  EXPECT_FALSE(rig.Do({kQuiet}));
}

TEST(GinGpu, DeliversOnEveryContextAndAgainAfterAReset) {
  Rig::Run(4, [](Rig& rig) {
    setenv(loopback::kDelaysVariable, "0,20,0,10", 1);
    ASSERT_OK(rig.Connect());
    EXPECT_EQ(rig.network().port().contexts, 4);
    ExchangeAmong(rig, 0b1111, 1);
    const LinkCounters sent = rig.network().counters().at(3 - rig.rank());
    EXPECT_EQ(sent.put_bytes, kLanes * kRangeBytes);
    EXPECT_EQ(sent.puts, kLanes * kPieces);
    EXPECT_EQ(sent.signals, kLanes);
    ASSERT_TRUE(rig.Meet());

    constexpr uint32_t kLiving = 0b1110;
    ASSERT_OK(rig.Connect(kLiving));
    if (rig.rank() == 0) return;
    EXPECT_FALSE(rig.Do({kPut, 0, 0b0001}));
    // Signals start from 0 again, so one that was left over would end the second receive early.
    const uint32_t peers = kLiving & ~(1U << rig.rank());
    EXPECT_FALSE(rig.Do({kRaise, 0, peers}));
    EXPECT_FALSE(rig.Do({kRaise, 1, peers}));
    ExchangeAmong(rig, kLiving, 2);
    rig.Meet();
  });
}

TEST(GinGpu, QuietAndFlushWaitForASlowContextWithNoKernelOnThePeer) {
  Rig::Run(3, [](Rig& rig) {
    setenv(loopback::kDelaysVariable, "0,0,1000,0", 1);
    ASSERT_OK(rig.Connect());
    const NodeTable nodes{.of = {0, 1, 2}};
    ASSERT_EQ(rig.network().port().ContextFor(1, 0, 1, nodes), 2);
    if (rig.rank() == 0) {
      for (const int lane : {0, 1}) EXPECT_FALSE(rig.Do({kPut, lane, 0b010, 8}));
      EXPECT_FALSE(rig.Do({kQuiet}));
    }
    rig.Meet();
    EXPECT_TRUE(rig.rank() != 1 || (rig.HasArrived(0, 0, 8) && rig.HasArrived(1, 0, 8)));

    ASSERT_EQ(rig.network().port().ContextFor(0, 0, 2, nodes), 2);
    if (rig.rank() == 0) {
      EXPECT_FALSE(rig.Do({kPut, 0, 0b100, 8}));
      EXPECT_OK(rig.network().Flush(SteadyNow() + absl::Seconds(20)));
    }
    rig.Meet();
    EXPECT_TRUE(rig.rank() != 2 || rig.HasArrived(0, 0, 8));
  });
}

TEST(GinGpu, DeadPeerHoldsUpNothing) {
  Rig::Run(3, [](Rig& rig) {
    ASSERT_OK(rig.Connect());
    if (rig.rank() == 2) _exit(0);
    rig.Meet();
    if (rig.rank() == 0) {
      rig.board().gone[0] = 0b100;
      EXPECT_FALSE(rig.Do({kPut, 0, 0b110}));
      EXPECT_FALSE(rig.Do({kRaise, 0, 0b110}));
      EXPECT_FALSE(rig.Do({kQuiet}));
      EXPECT_OK(rig.network().Flush(SteadyNow() + absl::Seconds(20)));
    } else {
      EXPECT_FALSE(rig.Do({kReceive, 0, 0b001}));
      // This rank is not told. Its wait ends with a fault, and leaves its CUDA context usable.
      rig.board().timeout_ns = 500'000'000;
      const Fault fault = rig.Do({kPut, 0, 0b100});
      EXPECT_EQ(fault.cause, Cause::kTimeout);
      EXPECT_EQ(fault.rank, 2);
      EXPECT_TRUE(rig.HasArrived(0, 0, kPieces));
    }
    rig.Meet();
    EXPECT_OK(rig.Connect(0b011));
  });
}

TEST(GinGpu, BackgroundErrorNamesTheLostPeerAlone) {
  Rig::Run(3, [](Rig& rig) {
    setenv(loopback::kReportLossVariable, "1", 1);
    ASSERT_OK(rig.Connect());
    if (rig.rank() == 2) _exit(0);
    rig.Meet();
    if (rig.rank() == 0) {
      EXPECT_FALSE(rig.Do({kPut, 0, 0b010, 8}));
      EXPECT_FALSE(rig.Do({kQuiet}));
      EXPECT_FALSE(rig.Do({kPut, 0, 0b100, 8}));
      EXPECT_TRUE(Fails(rig.network().Flush(SteadyNow()), {"rank 2"}));
      const absl::Time deadline = SteadyNow() + absl::Seconds(20);
      while (rig.lost() == 0 && SteadyNow() < deadline) absl::SleepFor(absl::Milliseconds(10));
      EXPECT_EQ(rig.lost(), 0b100);
    }
    rig.Meet();
  });
}

TEST(GinGpu, ConnectEndsWhenAPeerStaysAway) {
  Rig::Run(2, [](Rig& rig) {
    const absl::Status status = rig.Connect(0b11, 0b10, absl::Seconds(3));
    if (rig.rank() == 0) {
      EXPECT_TRUE(Fails(status, absl::StatusCode::kDeadlineExceeded, {"create a communicator"}));
      rig.Meet();
    }
    EXPECT_OK(rig.Connect());
  });
}

TEST(GinGpu, ConnectNamesAContextThatDoesNotAnswer) {
  Rig::Run(2, [](Rig& rig) {
    setenv(loopback::kDelaysVariable, "0,0,600000,0", 1);
    // The limit includes NCCL's start.
    EXPECT_TRUE(Fails(rig.Connect(0b11, 0, absl::Seconds(15)), absl::StatusCode::kDeadlineExceeded,
                      {rig.rank() == 0 ? "reach rank 1" : "reach rank 0", "GIN context 2 ("}));
    rig.Meet();
  });
}

TEST(GinGpu, ProbePassesOnlyWhereGinStarts) {
  Rig::Run(2, [](Rig& rig) {
    if (rig.rank() == 0) {
      // The second finds the plugin as the first has left it.
      for (int i = 0; i < 2; ++i) EXPECT_OK(gin::Probe(rig.backend(), {}));
      return;
    }
    setenv("NCCL_NET_PLUGIN", "none", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    EXPECT_TRUE(Fails(gin::Probe(rig.backend(), {}), {"GIN"}));
  });
}

}  // namespace
}  // namespace expertd::test
