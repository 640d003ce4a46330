#pragma once

#include "absl/strings/str_cat.h"
#include "tests/recovery/stage.h"
#include "tests/support/status.h"

namespace expertd::test {

using Code = absl::StatusCode;
using Order = Script::Order;

/// Fails a test in which any result has been wrong, and shows the logs of one that has failed.
class StageTest : public testing::Test {
 protected:
  absl::Status Begin(const StageOptions& options) {
    EXPERTD_ASSIGN_OR_RETURN(stage_, Stage::Start(options));
    return options.steps ? stage_->AwaitSteps() : absl::OkStatus();
  }

  void TearDown() override {
    if (stage_ == nullptr) return;
    EXPECT_EQ(stage_->wrong(), 0);
    if (HasFailure()) ADD_FAILURE() << stage_->Log();
    stage_ = nullptr;
  }

  Stage& stage() { return *stage_; }
  Actor& rank(int number) { return (*stage_)[number]; }

  /// A bit for each rank whose present worker has had an error.
  uint64_t Failed() {
    uint64_t ranks = 0;
    for (int number = 0; number < stage_->ranks(); ++number)
      ranks |= rank(number)->errors != 0 ? Bit(number) : 0;
    return ranks;
  }

  std::unique_ptr<Stage> stage_;
};

struct StageShape {
  const char* name;
  int nodes;
  int ranks_each;
  expertd_placement placement;
};

/// Runs each test on stages of several shapes.
class ShapedTest : public StageTest, public testing::WithParamInterface<StageShape> {
 protected:
  absl::Status Begin(StageOptions options) {
    options.nodes = GetParam().nodes;
    options.ranks_each = GetParam().ranks_each;
    options.placement = GetParam().placement;
    return StageTest::Begin(options);
  }
};

}  // namespace expertd::test
