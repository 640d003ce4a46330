// The join's proof of links, both the kernel's logic and the host's, over the model.
#include "daemon/transport/gin/greeting.h"

#include <gmock/gmock.h>

#include <numeric>

#include "base/clock.h"
#include "kernels/net/gin_greeting.h"
#include "tests/gin/model.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

/// Rank 1 joins a group of three nodes with two ranks each.
class GinGreetings : public testing::Test {
 protected:
  static constexpr int kRank = 1;
  static constexpr int kRanks = 6;
  static constexpr int kContexts = GinModel::kContexts;

  GinGreetings() {
    view_.layout.slot_bytes = kMinSlotBytes;
    view_.ranks_before = 0;
    std::iota(members_.begin(), members_.end(), 0);
  }

  /// Between two launches the network has time for all that it will ever do.
  std::vector<std::vector<int>> Launch(bool post) {
    for (int i = 0; !post && i < 100; ++i) model_.Pause(0);
    std::vector<std::vector<int>> unanswered(kRanks);
    for (int index = 0; index < kRanks * kContexts; ++index) {
      GinGreeting::Of(view_).Step(port_, index, post);
      if (port_.links[index].finished == 0)
        unanswered[index / kContexts].push_back(index % kContexts);
    }
    return unanswered;
  }

  std::string Join(absl::Duration limit = absl::Milliseconds(20)) {
    const gin::Greeter greeter{.step = [&](bool post) { return Launch(post); },
                               .nodes =
                                   [] {
                                     return NodeTable{{0, 2, 4, 6}, {0, 0, 1, 1, 2, 2}};
                                   },
                               .nccl_error = [&] { return nccl_error_; },
                               .nics =
                                   [] {
                                     return std::vector<std::string>{"mlx5_2", "mlx5_3"};
                                   }};
    return gin::ProveLinks(view_, model_.board(kRank), members_, greeter, SteadyNow() + limit)
        .ToString();
  }

  GinModel model_{kRanks};
  View view_ = model_.view(kRank);
  const GinPortOver<GinModel::Net> port_ = model_.port(kRank);
  std::vector<int> members_ = std::vector<int>(kRanks);
  absl::Status nccl_error_;
};

TEST_F(GinGreetings, OneWriteGoesOverEachContextToEachRankOfOtherNodes) {
  ASSERT_EQ(Join(), "OK");
  for (int peer = 0; peer < kRanks; ++peer) {
    EXPECT_EQ(model_.arrived(peer),
              std::vector(peer < 2 ? 0 : kContexts, view_.layout.slot_offset(0, 0, kRank)));
  }
}

TEST_F(GinGreetings, ThePortStartsAsIfNothingHadBeenSent) {
  ASSERT_EQ(Join(), "OK");
  for (int index = 0; index < kRanks * kContexts; ++index) {
    port_.Survey(index);
    const GinLink& link = port_.links[index];
    EXPECT_EQ(link.tickets + link.finished + link.puts + link.put_bytes + link.signals, 0);
    const GinModel::Net peer{&model_, index / kContexts};
    for (int signal = 0; signal < GinSignals(kRanks); ++signal) {
      EXPECT_EQ(peer.ReadSignal(index % kContexts, signal), 0);
    }
  }
}

TEST_F(GinGreetings, ItStaysWithinTheSignalsAndCountersThatItAsksFor) {
  Launch(true);
  for (int peer = 2; peer < kRanks; ++peer) {
    const GinModel::Operation& greeting = model_.queue(kRank, peer, 0).operations.at(0);
    EXPECT_LT(greeting.signal, GinGreeting::Signals(kRanks));
    EXPECT_LT(greeting.counter, GinGreeting::Counters(kRanks));
  }
}

TEST_F(GinGreetings, ADeadContextFailsTheJoinAndIsNamed) {
  model_.queue(kRank, 5, 2).held_until = UINT64_MAX;
  nccl_error_ = absl::UnavailableError("NCCL cannot go on");
  EXPECT_THAT(Join(), AllOf(HasSubstr("DEADLINE_EXCEEDED: rank 1 cannot reach rank 5 through GIN "
                                      "context 2 (probably on mlx5_2 or mlx5_3;"),
                            HasSubstr("NCCL cannot go on"), Not(HasSubstr("rail"))));
}

TEST_F(GinGreetings, ARailOnlyFabricIsNamed) {
  for (const int peer : {2, 4}) model_.Cut(kRank, peer);
  EXPECT_THAT(Join(), AllOf(HasSubstr("rank 2 through GIN contexts 0, 1, 2, 3"),
                            HasSubstr("2 of its 4 peers"), HasSubstr("may be rail-only")));
}

TEST_F(GinGreetings, RanksThatAreAbsentOrGoneOweNoAnswer) {
  std::erase(members_, 3);
  std::fill_n(model_.links(kRank, 3), kContexts, GinLink{});
  model_.Cut(kRank, 4);
  model_.board(kRank).gone[0] = 1 << 4;
  EXPECT_EQ(Join(), "OK");
  EXPECT_THAT(model_.arrived(3), testing::IsEmpty());
}

TEST_F(GinGreetings, ItLooksForAnswersOnceEvenIfNcclHasUsedUpTheTime) {
  EXPECT_EQ(Join(absl::ZeroDuration()), "OK");
}

}  // namespace
}  // namespace expertd::test
