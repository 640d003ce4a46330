// How a link is striped, proved at the join, and kept through a flap.
#include <net/if.h>
#include <sys/ioctl.h>

#include <fstream>

#include "base/clock.h"
#include "tests/transport/checks.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

Way Striped(int stripes) { return {"", "fabric", {{}}, false, false, {stripes}, true}; }

TEST(Stripes, RowsAreSharedAndCostThePeerOneTagAStripe) {
  constexpr uint64_t kRowBytes = 2048;
  constexpr uint64_t kRows = 512;
  Network network(Striped(4));
  Rig rig({});
  ASSERT_STARTS(rig, network.unruly_opener());
  const uint64_t tags = network.mischief.tags;
  const absl::Time start = SteadyNow();
  Fill(rig.words(0, rig.outbox(1), kRows * kRowBytes), 1);
  for (uint64_t at = 0; at < kRows * kRowBytes; at += kRowBytes) {
    ASSERT_TRUE(rig.Put(0, {0, 1, rig.inbox(0) + at, rig.outbox(1) + at, kRowBytes}));
  }
  ASSERT_TRUE(rig.Raise(0, 1, 1) && rig.AwaitSignal(1, 0, 1));
  EXPECT_TRUE(Received(rig, 1, 0, kRows * kRowBytes, 1));
  // A link that has been silent for 60 ms is asked, which takes as many tags and an answer.
  const int64_t asks = (SteadyNow() - start) / absl::Milliseconds(40);
  EXPECT_LE(network.mischief.tags - tags, 4 + 5 * asks);
  for (const auto& bytes : std::span(network.mischief.stripe_bytes).first(4)) {
    EXPECT_NEAR(bytes, kRows * kRowBytes / 4.0, 40'000);
  }
}

/// The slow stripe's tag may come before or behind those of the others.
TEST(Stripes, NeitherASignalNorAQuietPassesASlowStripe) {
  constexpr uint64_t kBytes = 300'000;
  std::atomic<int> slow = -1;
  Network network(Striped(3));
  network.mischief.is_cut = [&](int rank, int, int stripe) { return rank == 0 && stripe == slow; };
  Rig rig({});
  ASSERT_STARTS(rig, network.unruly_opener());
  for (int round = 1; round <= 3; ++round) {
    slow = round - 1;
    std::atomic<bool> quiet = false;
    Send(rig, 0, 1, kBytes, round);
    ASSERT_TRUE(rig.Raise(0, 1, round));
    std::jthread waiter([&] { quiet = rig.Quiet(0); });
    // Each of these carries an acknowledgement of what has come so far.
    for (int count = 1; count <= 2; ++count) {
      std::this_thread::sleep_for(kAWhile / 2);
      EXPECT_TRUE(rig.Raise(1, 0, 2 * round + count));
    }
    std::this_thread::sleep_for(kAWhile / 2);
    EXPECT_EQ(rig.ReadSignal(1, 0), round - 1);
    EXPECT_FALSE(quiet);
    slow = -1;
    waiter.join();
    EXPECT_TRUE(quiet && Received(rig, 1, 0, kBytes, round));
  }
}

/// Rank 0's error at its join with ranks 2 and 3 of another node. Each has two NICs.
std::string JoinError(std::function<bool(int, int, int)> is_cut) {
  Network network(Striped(2));
  network.mischief.is_cut = std::move(is_cut);
  Rig rig({.nodes = {2, 2}, .slot_bytes = kMinSlotBytes, .masked = {1}});
  return rig.Start(network.unruly_opener(), absl::Seconds(3)).ToString();
}

TEST(Greeting, ADeadStripeFailsTheJoinAndIsNamed) {
  EXPECT_THAT(JoinError([](int rank, int peer, int stripe) {
                return rank == 0 && peer == 2 && stripe == 1;
              }),
              AllOf(HasSubstr("rank 0 cannot reach rank 2 through tcp on lo+: it does not answer"),
                    Not(HasSubstr("rail"))));
}

TEST(Greeting, ARailOnlyFabricIsNamed) {
  EXPECT_THAT(JoinError([](int rank, int peer, int) { return rank % 2 != peer % 2; }),
              AllOf(HasSubstr("rank 0 cannot reach rank 3"), HasSubstr("may be rail-only")));
}

TEST(Greeting, ItIsAFullPacketFromWindowToWindow) {
  Network network(WayNamed("fabric"));
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, [&](const TransportContext& context) {
    const int rank = context.view.rank;
    Fill(rig.words(rank, context.view.layout.network_end() - 4096, 4096), rank);
    return network.opener()(context);
  });
  for (const int rank : {0, 1}) EXPECT_TRUE(Received(rig, rank, 1 - rank, 4096, 1 - rank));
}

uint64_t SentBytes(const std::string& interface) {
  uint64_t bytes = 0;
  std::ifstream("/sys/class/net/" + interface + "/statistics/tx_bytes") >> bytes;
  return bytes;
}

/// Rank 0 has one end of each cable of scripts/soft-roce, and rank 1 the other.
const Way kTwoCables = {"",
                        "verbs",
                        {{{"verbs-device", "rxe1,rxe3"}, {"verbs-nics", "2"}},
                         {{"verbs-device", "rxe2,rxe4"}, {"verbs-nics", "2"}}}};

TEST(Stripes, TwoDevicesEachCarryAShareOfOnePut_rdma) {
  SKIP_WITHOUT_SOFT_ROCE();
  constexpr uint64_t kBytes = 900'000;
  Network network(kTwoCables);
  Rig rig({});
  const absl::Time start = SteadyNow();
  ASSERT_STARTS(rig, network.opener());
  EXPECT_LT(SteadyNow() - start, absl::Seconds(4)) << "a greeting was lost, and had to be repeated";
  const uint64_t before[] = {SentBytes("net1"), SentBytes("net3")};
  Send(rig, 0, 1, kBytes, 1);
  ASSERT_TRUE(rig.Raise(0, 1, 1) && rig.AwaitSignal(1, 0, 1));
  EXPECT_TRUE(Received(rig, 1, 0, kBytes, 1));
  EXPECT_NEAR(SentBytes("net1") - before[0], kBytes / 2.0, kBytes / 20.0);
  EXPECT_NEAR(SentBytes("net3") - before[1], kBytes / 2.0, kBytes / 20.0);
}

void SetLink(const std::string& interface, bool up) {
  const Fd control(socket(AF_INET, SOCK_DGRAM, 0));
  ifreq request{};
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  ASSERT_EQ(ioctl(control.get(), SIOCGIFFLAGS, &request), 0);
  request.ifr_flags =
      static_cast<int16_t>(up ? request.ifr_flags | IFF_UP : request.ifr_flags & ~IFF_UP);
  ASSERT_EQ(ioctl(control.get(), SIOCSIFFLAGS, &request), 0);
}

TEST(Flap, ALinkThatIsDownForThreeSecondsIsOutlived_rdma) {
  SKIP_WITHOUT_SOFT_ROCE();
  constexpr uint64_t kBytes = 200'000;
  Network network(kTwoCables);
  Rig rig({.timeout = absl::Seconds(60)});
  ASSERT_STARTS(rig, network.opener());
  std::this_thread::sleep_for(kAWhile);
  SetLink("net4", false);
  Send(rig, 0, 1, kBytes, 1);
  EXPECT_TRUE(rig.Raise(0, 1, 1));
  std::this_thread::sleep_for(std::chrono::seconds(3));
  EXPECT_EQ(rig.ReadSignal(1, 0), 0);
  SetLink("net4", true);
  ASSERT_TRUE(rig.Quiet(0));
  EXPECT_EQ(rig.ReadSignal(1, 0), 1);
  EXPECT_TRUE(Received(rig, 1, 0, kBytes, 1));
  for (const int rank : {0, 1}) EXPECT_THAT(rig.link_errors(rank), IsEmpty());
  EXPECT_THAT(rig.warnings(1),
              Contains(AllOf(HasSubstr("rxe4"), HasSubstr("reported: port error"))));
}

}  // namespace
}  // namespace expertd::test
