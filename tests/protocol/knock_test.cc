#include "kernels/protocol/knock.h"

#include <gtest/gtest.h>

#include "tests/protocol/local_group.h"

namespace expertd::test {
namespace {

/// Plays doorbell kernels by a clock that only their naps advance.
class Knocks : public testing::Test {
 public:
  uint64_t Now() const { return now_ns_; }
  void Nap() {
    now_ns_ += 1000;
    if (now_ns_ == turn_ns_) TakeTurn();
  }

 protected:
  /// Runs a kernel whose turn comes after `turn_us`, and returns when it has knocked, or -1.
  int KnockUs(int turn_us) {
    Doorbell& doorbell = view().control(0).lanes[0].doorbells[ringing_.protocol];
    doorbell.knocked = doorbell.wake = now_ns_ = knocked_ = 0;
    turn_ns_ = turn_us * uint64_t{1000};
    Knocker(view(), ringing_, knocked_).KnockAhead(*this);
    const int at = doorbell.knocked != 0 ? static_cast<int>(now_ns_ / 1000) : -1;
    EXPECT_EQ(doorbell.wake, doorbell.knocked);
    // A second knock could come after the engine has taken the command, and keep it from parking.
    doorbell.knocked = 0;
    TakeTurn();
    EXPECT_EQ(doorbell.knocked, 0);
    return at;
  }

  Ringing ringing_{
      .command = {Op::kDispatch}, .protocol = kLowLatency, .fingerprint = ~uint64_t{0}};

 private:
  const View& view() { return group_[0].view(); }
  void TakeTurn() { Knocker(view(), ringing_, knocked_).NoteTurn(turn_ns_); }

  LocalGroup group_{{.ranks = 1}};
  uint64_t now_ns_ = 0;
  uint64_t turn_ns_ = 0;
  uint32_t knocked_ = 0;
};

TEST_F(Knocks, ComeShortlyBeforeTheTurnThatTheSameCallHadLast) {
  EXPECT_EQ(KnockUs(800), 0);
  EXPECT_EQ(KnockUs(800), 686);
  EXPECT_EQ(KnockUs(80), 80);
  EXPECT_EQ(KnockUs(10), 10);
  EXPECT_EQ(KnockUs(800), 0);
}

TEST_F(Knocks, DoNotGoByAnotherCallsWait) {
  KnockUs(800);
  ringing_.fingerprint -= uint64_t{1} << 40;
  EXPECT_EQ(KnockUs(800), 0);
}

TEST_F(Knocks, AreNotTimedForTheHighThroughputProtocol) {
  ringing_.protocol = kHighThroughput;
  KnockUs(800);
  EXPECT_EQ(KnockUs(800), 0);
}

TEST_F(Knocks, AreLeftOutByAHookWhichLeavesTheWaitOfItsCallAlone) {
  KnockUs(800);
  ringing_.command.phase = Phase::kReceive;
  EXPECT_EQ(KnockUs(1), -1);
  ringing_.command.phase = Phase::kBoth;
  EXPECT_EQ(KnockUs(800), 686);
}

}  // namespace
}  // namespace expertd::test
