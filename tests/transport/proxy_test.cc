// The proxy's guards, its failures, and what it costs.
#include <sys/mman.h>

#include <cstring>
#include <ctime>

#include "base/clock.h"
#include "daemon/transport/common/gpu_memory.h"
#include "daemon/transport/proxy/receiver.h"
#include "daemon/transport/raw_bandwidth.h"
#include "kernels/net/ring_port.h"
#include "tests/transport/checks.h"
#include "tests/transport/null_nic.h"

namespace {
std::atomic<int> environment_lookups = 0;
}  // namespace

/// Stands in for the C library's, in this program and in all that it loads.
extern "C" char* getenv(const char* name) noexcept {
  ++environment_lookups;
  const size_t length = std::strlen(name);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::strncmp(*entry, name, length) == 0 && (*entry)[length] == '=') {
      return *entry + length + 1;
    }
  }
  return nullptr;
}

namespace expertd::test {
namespace {

using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

void Bounce(const Rig& rig, uint64_t round) {
  for (const int rank : {0, 1}) {
    Send(rig, rank, 1 - rank, 4096, round);
    ASSERT_TRUE(rig.Raise(rank, 1 - rank, round) && rig.AwaitSignal(1 - rank, rank, round));
  }
}

TEST(Proxy, ABadEntryStopsTheRankAndSaysWhy) {
  Network network(WayNamed("fabric"));
  Rig rig({.nodes = {2, 2}, .slot_bytes = kMinSlotBytes, .masked = {1, 3}});
  const auto refuses = [&](const char* flaw, int ring, const RingEntry& entry) {
    ASSERT_STARTS(rig, network.opener());
    NetRing& target = rig.view(0).board->rings[ring];
    std::memcpy(&target.entries[0], &entry, offsetof(RingEntry, number));
    rig.view(0).control(0).ring_cursors[ring].reserved = 1;
    StoreRelease(target.entries[0].number, 1);
    ASSERT_TRUE(rig.Raise(0, 2, 1) && rig.Quiet(0));
    EXPECT_THAT(rig.link_errors(0).back(), Pair(0, HasSubstr(flaw)));
    EXPECT_EQ(rig.ReadSignal(2, 0), 0) << flaw;
    EXPECT_EQ(rig.transport(0).counters()[2].puts, 0) << flaw;
    rig.CloseAll();
  };
  constexpr RingOp kPut = RingOp::kPut;
  const uint64_t to = rig.inbox(0);
  const uint64_t from = rig.outbox(2);
  refuses("not this rank's to write", 2, {rig.inbox(1), from, 16, 2, kPut});
  refuses("not this rank's to write", 2, {to + kMinSlotBytes - 16, from, 32, 2, kPut});
  refuses("not this rank's to write", 2, {0, from, 16, 2, kPut});
  refuses("not this rank's to write", 2, {~uint64_t{15}, from, 32, 2, kPut});
  refuses("from outside", 2, {to, 0, 16, 2, kPut});
  refuses("from outside", 2, {to, rig.view(0).layout.network_end() - 16, 32, 2, kPut});
  refuses("not aligned", 2, {to + 8, from, 16, 2, kPut});
  refuses("no rank of another node", 1, {to, from, 16, 1, kPut});
  refuses("no rank of another node", 2, {to, from, 16, 6, kPut});
  refuses("a peer of another ring", 0, {to, from, 16, 2, kPut});
  refuses("not this rank's", 2,
          {SignalIndex(0, Signal::kControlMessage, 1), 1, 0, 2, RingOp::kSignal});
  refuses("unknown operation", 2, {to, from, 16, 2, RingOp{}});
  EXPECT_EQ(rig.link_errors(0).size(), 12);
}

TEST(Proxy, EachSlotAndThePipeMayBeFilledToTheLastByte) {
  Network network(WayNamed("fabric_gpu"));
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network.opener());
  const WindowLayout& layout = rig.view(1).layout;
  const std::pair<uint64_t, uint64_t> places[] = {
      {layout.slot_offset(0, 1, 1), kMinSlotBytes},
      {layout.slot_offset(1, 1, 1), kMinSlotBytes},
      {layout.pipe_offset(1, 1), kPipeHeaderBytes + layout.pipe_bytes}};
  for (const auto& [to, bytes] : places) {
    const uint64_t from = layout.network_end() - bytes;
    Fill(rig.words(1, from, bytes), to);
    ASSERT_TRUE(rig.Put(1, {0, 0, to, from, bytes}) && rig.Quiet(1));
    EXPECT_TRUE(Holds(rig.words(0, to, bytes), to));
  }
}

TEST(Proxy, ATagWidensToTheNearestNumber) {
  for (const uint64_t near : {uint64_t{1} << 19, uint64_t{1} << 32, uint64_t{5} << 40}) {
    for (const uint64_t number : {near - 200, near - 1, near, near + 200}) {
      const uint32_t word = proxy::Tag::For(proxy::Tag::kNote, kMaxRanks - 1, number, true).word();
      EXPECT_EQ(proxy::Tag::Of(word).Widen(near - 1), number);
      EXPECT_EQ(proxy::Tag::Of(word).source, kMaxRanks - 1);
    }
  }
}

TEST(Proxy, TrafficLooksNothingUpInTheEnvironment) {
  for (const char* way : {"fabric", "fabric_gpu"}) {
    Network network(WayNamed(way));
    Rig rig({.slot_bytes = kMinSlotBytes});
    ASSERT_STARTS(rig, network.opener());
    const int before = environment_lookups;
    ASSERT_GT(before, 0);
    for (uint64_t round = 1; round <= 20; ++round) Bounce(rig, round);
    ASSERT_TRUE(rig.Quiet(0));
    EXPECT_EQ(environment_lookups, before);
  }
}

TEST(Proxy, ItSleepsWhenIdleAndAnEntryWakesIt) {
  Network network(WayNamed("fabric"));
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network.opener());
  const std::clock_t start = std::clock();
  std::this_thread::sleep_for(5 * kAWhile);
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 50) << "a thread that spins takes far more";

  Board& board = *rig.view(0).board;
  uint64_t round = 0;
  EXPECT_TRUE(Eventually([&] {
    if (LoadAcquire(board.rings[RingFor(0, 1)].asleep) != 0) Bounce(rig, ++round);
    return LoadAcquire(board.rings[0].bell) != 0;
  }));
}

TEST(Proxy, AnUnusedWindowTakesNoMemory) {
  Network network(WayNamed("fabric"));
  Rig rig({.slot_bytes = uint64_t{256} << 20});
  ASSERT_STARTS(rig, network.opener());
  Bounce(rig, 1);
  const uint64_t bytes = rig.view(0).layout.bytes();
  const uint64_t page = getpagesize();
  std::vector<unsigned char> resident(bytes / page);
  ASSERT_EQ(mincore(rig.view(0).window(0), bytes, resident.data()), 0);
  EXPECT_LT(std::ranges::count(resident, 1) * page, bytes / 100);
}

/// Rank 1 takes a put and a signal, while its GPU has yet to finish what it was asked.
void ExpectSignalToWait(Network& network, const char* registration) {
  std::atomic<bool> busy = true;
  std::atomic<int> waits = 0;
  std::atomic<bool> started = false;
  network.gpu.on_wait = [&] {
    if (!started) return absl::OkStatus();
    for (++waits; busy;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return absl::OkStatus();
  };
  Network plain(WayNamed("fabric"));
  Rig rig({.nodes = {1, 2}, .slot_bytes = kMinSlotBytes, .masked = {2}});
  ASSERT_STARTS(rig, [&](const TransportContext& context) {
    return (context.view.rank == 0 ? plain : network).opener()(context);
  });
  EXPECT_THAT(rig.transport(1).description(), HasSubstr(registration));
  started = true;
  Send(rig, 0, 1, 4096, 7);
  EXPECT_TRUE(rig.Raise(0, 1, 1) && Eventually([&] { return waits != 0; }));
  std::this_thread::sleep_for(kAWhile);
  EXPECT_EQ(rig.ReadSignal(1, 0), 0);
  busy = false;
  ASSERT_TRUE(rig.AwaitSignal(1, 0, 1));
  EXPECT_TRUE(Received(rig, 1, 0, 4096, 7));
}

TEST(Proxy, ASignalWaitsUntilAllGpusOfTheNodeSeeItsData) {
  using enum NicAccess::Ordering;
  const Way way = WayNamed("fabric_gpu");
  Network flushed(way, {.ordering = kOwner, .can_flush = true});
  ExpectSignalToWait(flushed, "flushed before each signal");
  Network unflushable(way, {.ordering = kOwner});
  ExpectSignalToWait(unflushable, "host bounce buffer (the GPU neither orders nor flushes");
  Network unreachable(way, {.gpu = 0});
  ExpectSignalToWait(unreachable, "host bounce buffer (the provider cannot reach GPU memory)");

  Network alone(way, {.ordering = kOwner, .can_flush = true});
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, alone.opener());
  Bounce(rig, 1);
  EXPECT_EQ(alone.gpu.flushes, 0);
}

TEST(Proxy, ItFlushesOnlyForASignalOrAQuiet) {
  for (const bool ordered : {false, true}) {
    Network network({"", "fabric", {{}}, false, true, {1}, ordered},
                    {.ordering = NicAccess::Ordering::kNobody, .can_flush = true});
    Rig rig({.slot_bytes = kMinSlotBytes});
    ASSERT_STARTS(rig, network.unruly_opener());
    const auto put = [&](uint64_t seed) {
      Send(rig, 0, 1, 4096, seed);
      ASSERT_TRUE(rig.Put(0, {0, 1, rig.inbox(0) + 4096, rig.outbox(1), 16}));
    };
    network.gpu.flushes = 0;
    put(1);
    ASSERT_TRUE(rig.Quiet(0));
    const int quieted = network.gpu.flushes;
    EXPECT_GE(quieted, 1);
    put(2);
    ASSERT_TRUE(rig.Raise(0, 1, 1) && rig.AwaitSignal(1, 0, 1));
    // On a slow machine the proxy may have asked for an acknowledgement before the signal.
    const int flushes = network.gpu.flushes;
    EXPECT_GT(flushes, quieted);
    ASSERT_TRUE(rig.Raise(0, 1, 2) && rig.Quiet(0));
    EXPECT_EQ(network.gpu.flushes, flushes);
  }
}

TEST(Proxy, PayloadAloneIsNeitherFlushedNorAcknowledged) {
  FakeGpu gpu({});
  const auto board = std::make_unique<Board>();
  proxy::WindowAccess access(gpu, {.layout = {.ranks = 2}}, *board, nullptr, proxy::Path::kFlushed,
                             {});
  NullNic nic;
  proxy::Sender sender(access, 1, false, std::array{&nic.channel(0)});
  proxy::Receiver receiver(access, 1, sender);
  for (uint64_t count = 1; count <= 10; ++count) {
    const bool asks = count == 10;
    ASSERT_EQ(receiver.OnTag(
                  proxy::Tag::For(proxy::Tag::kPayload, 1, proxy::kFirstNumber + count - 1, asks)),
              nullptr);
    ASSERT_TRUE(access.Settle().ok());
    EXPECT_EQ(gpu.flushes, asks ? 1 : 0);
    EXPECT_EQ(receiver.Visible() - proxy::kFirstNumber, asks ? count : 0);
  }
}

TEST(Visibility, KernelsAloneCannotFlush) {
  using enum NicAccess::Ordering;
  const View alone{.layout = {.ranks = 2}, .ranks_behind = 1};
  const View neighboured{.layout = {.ranks = 3}, .ranks_behind = 1};
  EXPECT_EQ(VisibilityWithoutHost({.ordering = kAllDevices}, neighboured).value(), "");
  EXPECT_EQ(VisibilityWithoutHost({.ordering = kOwner}, alone).value(), "");
  EXPECT_THAT(VisibilityWithoutHost(kDirectGpu, neighboured).value(), HasSubstr("cannot flush"));
  EXPECT_FALSE(VisibilityWithoutHost({.ordering = kNobody, .can_flush = true}, alone).ok());
}

TEST(Proxy, AFailedCopyRaisesNoSignal) {
  Network network(WayNamed("fabric_gpu"));
  std::atomic<bool> fallen = false;
  network.gpu.on_wait = [&] {
    return fallen ? absl::InternalError("the GPU fell off the bus") : absl::OkStatus();
  };
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network.opener());
  fallen = true;
  Send(rig, 0, 1, 4096, 1);
  ASSERT_TRUE(rig.Raise(0, 1, 1) && rig.Quiet(0));
  EXPECT_THAT(rig.link_errors(0), ElementsAre(Pair(0, HasSubstr("fell off the bus"))));
  EXPECT_EQ(rig.ReadSignal(1, 0), 0);

  rig.CloseAll();
  EXPECT_THAT(rig.Start(network.opener()).ToString(), HasSubstr("fell off the bus"));
}

/// Rank 1 goes without a word, as when its engine is killed.
void ExpectDeathToBeReported(const Way& way, absl::Duration timeout, const char* report) {
  Network network(way);
  Rig rig({.nodes = {1, 2}, .slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network.unruly_opener());
  network.mischief.stalled_source = 1;
  rig.Close(1);
  uint64_t& timeout_ns = rig.view(0).board->timeout_ns;
  const uint64_t usual = std::atomic_ref(timeout_ns).exchange(absl::ToInt64Nanoseconds(timeout));
  Send(rig, 0, 1, 4096, 1);
  ASSERT_TRUE(Eventually([&] { return !rig.link_errors(0).empty(); }));
  StoreRelaxed(timeout_ns, usual);
  for (const int peer : {1, 2}) Send(rig, 0, peer, 4096, peer);
  ASSERT_TRUE(rig.Quiet(0));
  EXPECT_TRUE(Received(rig, 2, 0, 4096, 2));
  EXPECT_THAT(rig.link_errors(0), ElementsAre(Pair(1, ContainsRegex(report))));
}

TEST(Proxy, ADeadPeerIsReportedOnce) {
  ExpectDeathToBeReported(WayNamed("fabric"), absl::Seconds(1),
                          "rank 0 cannot reach rank 1 through tcp on lo");
}

TEST(Proxy, ACompletionErrorNamesNicAndPeer_rdma) {
  SKIP_WITHOUT_SOFT_ROCE();
  const TransportOptions hasty = {{"verbs-device", "rxe1"}, {"verbs-timeout", "16"}};
  ExpectDeathToBeReported({"", "verbs", {hasty, {{"verbs-device", "rxe2"}}}}, absl::Minutes(2),
                          "cannot reach rank 1 through rxe1 port 1 .*retry counter exceeded");
}

TEST(Proxy, ConnectNamesWhoDoesNotAnswer) {
  Network network(WayNamed("fabric"));
  network.mischief.stalled_source = 1;
  Rig rig({.slot_bytes = kMinSlotBytes});
  EXPECT_THAT(rig.Start(network.unruly_opener(), absl::Milliseconds(100)).ToString(),
              ContainsRegex("cannot reach rank . through tcp on lo: it does not answer"));
}

TEST(Proxy, AnAddressThatIsCutShortIsRefused) {
  Network network(WayNamed("fabric"));
  Rig rig({.slot_bytes = kMinSlotBytes, .masked = {1}});
  ASSERT_STARTS(rig, [&](const TransportContext& context) {
    const auto spare = network.opener()(context);
    const std::string endpoint_address = (*spare)->endpoint_address();
    for (size_t size = 1; size < endpoint_address.size(); ++size) {
      const std::string endpoint_addresses[] = {endpoint_address, endpoint_address.substr(0, size)};
      EXPECT_THAT((*spare)->Connect(endpoint_addresses, SteadyNow()).ToString(),
                  HasSubstr("reach rank 1"));
    }
    return network.opener()(context);
  });
}

TEST(RawBandwidth, BothEndsMeasureIt) {
  std::unique_ptr<RawLink> links[2];
  for (const int side : {0, 1}) links[side] = *RawLink::Open("fabric", {}, "127.0.0.1", side);
  for (const int side : {0, 1})
    ASSERT_TRUE(links[side]->Connect(links[1 - side]->endpoint_address()).ok());
  InParallel(2, [&](int side) {
    EXPECT_GT(links[side]->Measure(20 << 20, SteadyNow() + absl::Minutes(1)).value_or(0), 0);
  });
  EXPECT_THAT(links[0]->Measure(1, SteadyNow()).status().ToString(), HasSubstr("silent"));
  EXPECT_THAT(MeasureRawBandwidth("gin", {}, 1).status().ToString(), HasSubstr("not gin"));
}

}  // namespace
}  // namespace expertd::test
