#include "client/failure_inbox.h"

#include <gtest/gtest.h>

#include <memory>

namespace expertd::client {
namespace {

class FailureInboxTest : public testing::Test {
 protected:
  /// The failure has its number as its sequence.
  void Post(uint64_t number, int lane) {
    board_->failures[number % Board::kFailures] = {number + 1, {.lane = lane, .sequence = number}};
  }
  /// -1 if there is none.
  int64_t Take(int lane) {
    const std::optional<Failure> failure = inbox_.Take(lane);
    return failure ? static_cast<int64_t>(failure->sequence) : -1;
  }

  const std::unique_ptr<Board> board_ = std::make_unique<Board>();
  FailureInbox inbox_{*board_};
};

TEST_F(FailureInboxTest, AllLanesGiveTheEarliestFailureAndForgetTheRest) {
  Post(0, 1);
  Post(1, 0);
  EXPECT_EQ(Take(kAllLanes), 0);
  EXPECT_EQ(Take(0), -1);
}

TEST_F(FailureInboxTest, ALaneNeedNotWaitForAnEntryThatTheOtherStillWrites) {
  Post(1, 1);
  EXPECT_EQ(Take(1), 1);
  EXPECT_EQ(board_->failures_taken, 0);
  Post(0, 0);
  EXPECT_EQ(Take(1), -1);
  EXPECT_EQ(board_->failures_taken, 2);
  EXPECT_EQ(Take(0), 0);
}

}  // namespace
}  // namespace expertd::client
