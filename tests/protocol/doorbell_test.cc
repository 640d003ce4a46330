#include <gmock/gmock.h>

#include <random>

#include "absl/time/clock.h"
#include "tests/protocol/trip.h"
#include "tests/support/eventually.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

reference::Batch SmallBatch(expertd_layout layout) {
  return MakeBatch({layout, EXPERTD_FORMAT_FP8, 136, 5, 3, 20}, {20, 9},
                   reference::Routing::kRagged, 5);
}

reference::Batch LoneBatch() {
  return MakeBatch({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 8, 2, 1, 4}, {4},
                   reference::Routing::kUniform, 5);
}

void ExpectGroupWorks(LocalGroup& group) {
  for (const expertd_layout layout : {EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT}) {
    const auto batch = SmallBatch(layout);
    group.OnEachRank(
        [&](LocalRank& rank) { Trip(rank, batch, {.in_window = true}).RunAndCheck(); });
  }
}

TEST(Doorbell, ServesResidentAndParked) {
  LocalGroup group({.ranks = 2});
  const LocalRank::Serving resident(group[0], absl::Hours(1));
  const LocalRank::Serving parked(group[1], absl::ZeroDuration());
  ExpectGroupWorks(group);
  absl::SleepFor(absl::Milliseconds(200));
  ExpectGroupWorks(group);
  EXPECT_EQ(resident.generations(), 1);
  EXPECT_GT(parked.generations(), 1);
}

TEST(Doorbell, AResidentKernelMakesWayForTheOtherProtocol) {
  LocalGroup group({.ranks = 1});
  const LocalRank::Serving serving(group[0], absl::Hours(1));
  const auto batch = LoneBatch();
  const uint64_t& bell = group[0].doorbell(kHighThroughput).bell;
  group[0].Run({Op::kBarrier});
  const uint64_t generation = GenerationOf(LoadRelaxed(bell));
  Trip(group[0], batch, {.in_window = true}).RunAndCheck();
  EXPECT_TRUE(Eventually([&] { return GenerationOf(LoadRelaxed(bell)) == generation + 1; }));
}

TEST(Doorbell, AKnockWakesOneGenerationWhichParksAgainIfNoRingFollows) {
  LocalGroup group({.ranks = 1});
  const LocalRank::Serving serving(group[0], absl::ZeroDuration());
  Doorbell& doorbell = group[0].doorbell();
  const auto awaits_knock = [&] {
    return LoadRelaxed(doorbell.wake) + 1 == WakeOf(GenerationOf(LoadRelaxed(doorbell.bell)));
  };
  group[0].Run({Op::kBarrier});
  ASSERT_TRUE(Eventually(awaits_knock));
  const int before = serving.generations();
  StoreRelaxed(doorbell.knocked, 1);
  OrRelaxed(doorbell.wake, 1);
  ASSERT_TRUE(Eventually([&] { return serving.generations() > before && awaits_knock(); }));
  EXPECT_EQ(serving.generations(), before + 1);
  group[0].Run({Op::kBarrier});
  EXPECT_EQ(group[0].TakeError(), "");
  EXPECT_EQ(LoadRelaxed(doorbell.knocked), 0);
}

TEST(Doorbell, ARefusedCommandHasNoResult) {
  LocalGroup group({.ranks = 1});
  const LocalRank::Serving serving(group[0], absl::Hours(1));
  const auto batch = LoneBatch();
  Trip trip(group[0], batch, {.in_window = true});
  trip.RunAndCheck();
  trip.combine.buffers[kX] += group[0].view().layout.heap_bytes;
  group[0].RingInWindow(trip.combine);
  EXPECT_THAT(group[0].TakeError(), HasSubstr("x would end at byte"));
  const std::span out(trip.combine.buffer<reference::Bf16>(kOut), 4 * 8);
  EXPECT_TRUE(std::ranges::all_of(out, reference::IsBf16Nan));
}

TEST(Doorbell, LosesNoRingThatRacesWithParkingOrWrapsItsCount) {
  constexpr uint64_t kFirst = (1 << 16) - 100;
  constexpr int kRings = 400;
  LocalGroup group({.ranks = 1, .grid = {2, 1, 2}, .first_sequence = kFirst});
  const LocalRank::Serving serving(group[0], absl::Microseconds(100));
  for (int ring = 0; ring < kRings; ++ring) {
    group[0].Run({Op::kBarrier});
    absl::SleepFor(absl::Microseconds(ring % 200));
  }
  EXPECT_EQ(group[0].TakeError(), "");
  EXPECT_EQ(LoadRelaxed(group[0].view().control(0).lanes[0].state.sequence), kFirst + kRings);
}

TEST(Doorbell, AFreshWindowHoldsNoCommandWhenTheFirstTagIsZero) {
  LocalGroup group({.ranks = 1, .first_sequence = 65535});
  StoreRelaxed(group[0].doorbell().wake, WakeOf(65536));
  const LocalRank::Serving serving(group[0], absl::Hours(1));
  absl::SleepFor(absl::Milliseconds(100));
  group[0].Run({Op::kBarrier});
  EXPECT_EQ(group[0].TakeError(), "");
}

TEST(Doorbell, TheLongestTimeoutDoesNotWrapAround) {
  LocalGroup group({.ranks = 1, .timeout = absl::InfiniteDuration()});
  ReadOrders(group[0].view());
  EXPECT_FALSE(ReasonToGiveUp(group[0].view(), -1, 3'000'000'000));
}

TEST(Doorbell, GarbageIsRefusedForThatRankAlone) {
  LocalGroup group({.ranks = 2});
  const LocalRank::Serving first(group[0], absl::Hours(1));
  const LocalRank::Serving second(group[1], absl::Hours(1));
  const auto batch = SmallBatch(EXPERTD_LAYOUT_EXPERT);
  const Command valid = Trip(group[0], batch, {.in_window = true}).dispatch;
  std::mt19937 random(9);
  for (int attempt = 0; attempt < Doorbell::kWords; ++attempt) {
    // Valid up to some word, so that every check is reached. Addresses are no references.
    auto words = std::bit_cast<std::array<uint32_t, Doorbell::kWords>>(valid);
    std::generate(words.begin() + attempt, words.end(), std::ref(random));
    group[0].Ring(std::bit_cast<Command>(words), attempt % 2 == 0 ? kLowLatency : kHighThroughput);
    ASSERT_THAT(group[0].TakeError(), HasSubstr("was refused")) << "from word " << attempt;
  }
  EXPECT_EQ(group[1].TakeError(), "");
  ExpectGroupWorks(group);
}

TEST(Doorbell, ABufferMayEndAtTheEndOfItsRegionAndNoFurther) {
  LocalGroup group({.ranks = 1, .heap_bytes = 4096});
  const LocalRank::Serving serving(group[0], absl::Hours(1));
  Command count{.op = Op::kCount, .shape = {Layout::kToken, Format::kBf16, 8, 4, 1}};
  count.buffers[kExpertCounts] = MakeReference(kHeapRegion, 4096 - 16);
  group[0].Ring(count);
  EXPECT_EQ(group[0].TakeError(), "");
  count.buffers[kExpertCounts] += 4;
  group[0].Ring(count);
  EXPECT_THAT(group[0].TakeError(),
              HasSubstr("expert_counts would end at byte 4100 of a region of 4096 bytes"));
}

TEST(Doorbell, AnOverwrittenBellIsReportedAndMended) {
  LocalGroup group({.ranks = 2});
  const LocalRank::Serving first(group[0], absl::Hours(1));
  const LocalRank::Serving second(group[1], absl::Hours(1));
  group[0].Run({Op::kPing});
  StoreRelaxed(group[0].doorbell().bell, 0x0123456789abcdef);
  std::string error;
  for (int tries = 0; error.empty() && tries < 20'000; ++tries) {
    absl::SleepFor(absl::Milliseconds(1));
    error = group[0].TakeError();
  }
  EXPECT_THAT(error, HasSubstr("the doorbell was overwritten"));
  ExpectGroupWorks(group);
}

TEST(Doorbell, ADoorbellKernelGivesUpOnALostEngine) {
  LocalGroup group({.ranks = 1});
  StoreRelaxed(group[0].board().abort, static_cast<uint64_t>(Abort::kEngineLost));
  group[0].Ring({Op::kBarrier});
  EXPECT_THAT(group[0].TakeError(), HasSubstr("the engine of rank 0 has ended"));
}

TEST(Doorbell, AnAbandonedCommandHasNoResultAndALateEngineLeavesItsBuffersAlone) {
  LocalGroup group({.ranks = 1});
  const auto batch = LoneBatch();
  Trip trip(group[0], batch, {.in_window = true});
  group[0].Run(trip.dispatch);
  const auto ring = [&](const Command& command) {
    group[0].RingInWindow(command);
    EXPECT_THAT(group[0].TakeError(), HasSubstr("the engine of rank 0 has ended"));
  };
  StoreRelaxed(group[0].board().abort, static_cast<uint64_t>(Abort::kEngineLost));
  ring(trip.combine);
  const std::span out(trip.combine.buffer<reference::Bf16>(kOut), 4 * 8);
  EXPECT_TRUE(std::ranges::all_of(out, reference::IsBf16Nan));
  ring(trip.dispatch);
  EXPECT_THAT(std::span(trip.dispatch.buffer<int32_t>(kExpertCounts), 2), testing::Each(0));

  std::ranges::fill(out, 42);
  {
    const LocalRank::Serving late(group[0], absl::Hours(1));
    while (late.generations() == 0) std::this_thread::yield();
  }
  EXPECT_THAT(out, testing::Each(42));
  EXPECT_EQ(group[0].TakeError(), "");
}

}  // namespace
}  // namespace expertd::test
