#include "client/errors.h"

#include <gtest/gtest.h>

#include <thread>

namespace expertd::client {
namespace {

TEST(ClientErrors, OnlyAnOperationsFailureNamesTheOperation) {
  const Failure failure{
      .fault = {.rank = 5}, .op = Op::kCombine, .lane = 1, .sequence = 1ULL << 40};
  EXPECT_EQ(Report(WithFailure(absl::DeadlineExceededError("late"), failure, 0)),
            EXPERTD_DEADLINE_EXCEEDED);
  EXPECT_STREQ(LastError().message, "late");
  EXPECT_STREQ(LastError().operation, "combine");
  EXPECT_EQ(LastError().lane, 1);
  EXPECT_EQ(LastError().rank, 5);
  EXPECT_EQ(LastError().sequence, 1LL << 40);

  EXPECT_EQ(Report(absl::NotFoundError("gone")), EXPERTD_NOT_FOUND);
  EXPECT_STREQ(LastError().operation, "");
  EXPECT_EQ(LastError().lane, -1);
  EXPECT_EQ(LastError().rank, -1);
  EXPECT_EQ(LastError().sequence, -1);
}

TEST(ClientErrors, LastsThroughSuccessesAndOtherThreadsFailures) {
  Report(absl::AbortedError("mine"));
  EXPECT_EQ(Report(absl::OkStatus()), EXPERTD_OK);
  std::thread([] {
    EXPECT_EQ(LastError().code, EXPERTD_OK);
    EXPECT_STREQ(LastError().message, "");
    Report(absl::InternalError("theirs"));
  }).join();
  EXPECT_EQ(LastError().code, EXPERTD_ABORTED);
  EXPECT_STREQ(LastError().message, "mine");
}

}  // namespace
}  // namespace expertd::client
