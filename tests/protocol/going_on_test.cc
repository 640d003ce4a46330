// Commands that `start`: the engine goes on to receive if its peers are there, and else stops.
#include <gmock/gmock.h>

#include <random>

#include "absl/time/clock.h"
#include "kernels/host/commands.h"
#include "tests/protocol/trip.h"
#include "tests/support/eventually.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

reference::Batch BatchOf(expertd_layout layout, const std::vector<int>& tokens, uint64_t seed = 5) {
  return MakeBatch({layout, EXPERTD_FORMAT_CAST_FP8, 136, 6, 3, 12}, tokens,
                   reference::Routing::kRagged, seed);
}

Command Starting(Command command) {
  command.starts = 1;
  return command;
}

/// Starts a command, and returns what the engine has made of it.
Headway StartAndSettle(LocalRank& rank, const Command& command) {
  const uint64_t& done = rank.doorbell(kLowLatency).done;
  const uint64_t before = LoadAcquire(done);
  rank.Run(Starting(command));
  EXPECT_TRUE(Eventually([&] { return Headway{LoadAcquire(done) - before}.ended(); }));
  return {LoadAcquire(done) - before};
}

class GoingOn : public testing::Test {
 protected:
  LocalGroup group_{{.ranks = 2, .grid = {3, 2, 2}}};
  const LocalRank::Serving first_{group_[0], absl::Hours(1)};
  const LocalRank::Serving second_{group_[1], absl::ZeroDuration()};
  const reference::Batch batch_ = BatchOf(EXPERTD_LAYOUT_EXPERT, {12, 7});
  Trip early_{group_[0], batch_, {.in_window = true}};
  Trip late_{group_[1], batch_, {.in_window = true}};
};

TEST_F(GoingOn, TheFirstRankStopsAndTheLastNeedsNoReceiveHalf) {
  EXPECT_TRUE(StartAndSettle(group_[0], early_.dispatch).halted());
  // The last rank is late for nobody but itself, and its own blocks may be slow.
  if (!StartAndSettle(group_[1], late_.dispatch).halted()) {
    EXPECT_EQ(late_.CheckDispatch(), absl::OkStatus());
  }
  group_[0].Run(InPhase(early_.dispatch, Phase::kReceive));
  group_[1].Run(InPhase(late_.dispatch, Phase::kReceive));
  EXPECT_EQ(early_.CheckDispatch(), absl::OkStatus());
  EXPECT_EQ(late_.CheckDispatch(), absl::OkStatus());

  EXPECT_TRUE(StartAndSettle(group_[0], early_.combine).halted());
  group_[1].Run(late_.combine);
  group_[0].Run(InPhase(early_.combine, Phase::kReceive));
  EXPECT_EQ(early_.CheckCombine(), absl::OkStatus());
  EXPECT_EQ(late_.CheckCombine(), absl::OkStatus());
  EXPECT_EQ(group_[0].TakeError() + group_[1].TakeError(), "");
}

TEST_F(GoingOn, NoOperationButItsReceiveHalfMayFollow) {
  group_[0].Run(Starting(early_.dispatch));
  group_[0].Run({Op::kBarrier});
  EXPECT_THAT(group_[0].TakeError(), HasSubstr("receive half"));
  group_[1].Run(late_.dispatch);
  group_[0].Run(InPhase(early_.dispatch, Phase::kReceive));
  EXPECT_EQ(early_.CheckDispatch(), absl::OkStatus());
  EXPECT_EQ(group_[0].TakeError(), "");
}

TEST_F(GoingOn, APingMayPassBetweenTheHalves) {
  group_[0].Run(Starting(early_.dispatch));
  group_[0].Run({Op::kPing});
  group_[1].Run(late_.dispatch);
  group_[0].Run(InPhase(early_.dispatch, Phase::kReceive));
  EXPECT_EQ(early_.CheckDispatch(), absl::OkStatus());
  EXPECT_EQ(group_[0].TakeError(), "");
}

TEST(GoingOnAlone, AReceiveHalfWithOtherOutputsFails) {
  LocalGroup group({.ranks = 1, .grid = {1, 1, 1}});
  const LocalRank::Serving serving(group[0], absl::Hours(1));
  const auto batch = BatchOf(EXPERTD_LAYOUT_EXPERT, {12});
  const Trip started(group[0], batch, {.in_window = true});
  const Trip other(group[0], batch, {.in_window = true});
  ASSERT_FALSE(StartAndSettle(group[0], started.dispatch).halted());
  EXPECT_EQ(started.CheckDispatch(), absl::OkStatus());
  group[0].Run(InPhase(other.dispatch, Phase::kReceive));
  EXPECT_THAT(group[0].TakeError(), HasSubstr("send half"));
  EXPECT_THAT(std::span(other.dispatch.buffer<int32_t>(kExpertCounts), 6), testing::Each(0));
}

TEST(GoingOnBySeed, BlocksAgreeHoweverLateThePeersAre) {
  constexpr std::array kLayouts = {EXPERTD_LAYOUT_EXPERT, EXPERTD_LAYOUT_TOKEN,
                                   EXPERTD_LAYOUT_EXPANDED};
  for (uint64_t seed = 0; seed < 6; ++seed) {
    LocalGroup group({.ranks = 2,
                      .grid = {3, 1, 2},
                      .policy = seed % 2 == 0 ? Policy::kFail : Policy::kMask,
                      .seed = seed});
    const auto batch = BatchOf(kLayouts[seed % 3], {12, 7}, seed);
    group.OnEachRank([&](LocalRank& rank) {
      const LocalRank::Serving serving(rank, absl::Microseconds(100 * rank.rank()));
      std::mt19937 random(2 * seed + rank.rank());
      const auto run = [&](const Command& command) {
        absl::SleepFor(absl::Microseconds(random() % 300));
        rank.Run(Starting(command));
        // The rows are the caller's again.
        std::memset(command.buffer(kX), 0xff, BytesOfBuffer(rank.view(), command, kX));
        rank.Run(InPhase(command, Phase::kReceive));
        EXPECT_EQ(rank.TakeError(), "");
      };
      for (int step = 0; step < 5; ++step) {
        const Trip trip(rank, batch, {.in_window = true});
        run(trip.dispatch);
        EXPECT_EQ(trip.CheckDispatch(), absl::OkStatus()) << "seed " << seed;
        run(trip.combine);
        EXPECT_EQ(trip.CheckCombine(), absl::OkStatus()) << "seed " << seed;
      }
    });
  }
}

}  // namespace
}  // namespace expertd::test
