// What the library keeps for its caller: sizes, the lanes' state, exact dispatches and the watcher.

#include <gmock/gmock.h>

#include <atomic>
#include <numeric>

#include "tests/client/library.h"
#include "tests/support/eventually.h"

namespace expertd::test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

constexpr int kHidden = 2048;
/// A batch of 2 MiB, which leaves while the host reads the counts.
constexpr int kEarlyTokens = 512;

/// A rank's exact dispatch in which token t has the expert t % 2, and rows that name it.
struct ExactDispatch {
  ExactDispatch(const Group& group, int rank, int tokens)
      : group(group.get()), rank(rank), x(size_t{kHidden} * tokens), ids(tokens) {
    for (int token = 0; token < tokens; ++token) {
      ids[token] = token % 2;
      std::fill_n(&x[size_t{kHidden} * token], kHidden, 1000 * rank + token);
    }
    args.tokens = tokens;
    args.x = x.data();
    args.ids = ids.data();
  }

  expertd_sizes Sizes() const {
    expertd_sizes sizes{.size = sizeof sizes};
    EXPECT_EQ(expertd_get_sizes(&args, rank, 2, &sizes), EXPERTD_OK);
    return sizes;
  }

  /// Begins with a handle that has no room for any row.
  expertd_counts Count() {
    first_handle.resize(Sizes().handle_bytes);
    args.handle = first_handle.data();
    expertd_counts counts{};
    EXPECT_OK(ToStatus(expertd_begin_exact(group, &args)));
    EXPECT_OK(ToStatus(expertd_await_counts(group, 0, 0, &counts, &expert_count)));
    return counts;
  }

  /// Returns the first value of each delivered row.
  absl::StatusOr<std::vector<int>> Run() {
    args.capacity = static_cast<int32_t>(Count().rows);
    const expertd_sizes sizes = Sizes();
    std::vector<uint16_t> out(size_t{kHidden} * sizes.rows);
    handle.resize(sizes.handle_bytes);
    args.handle = handle.data();
    args.out = out.data();
    EXPERTD_RETURN_IF_ERROR(ToStatus(expertd_end_exact(group, 0, &args)));
    EXPERTD_RETURN_IF_ERROR(ToStatus(expertd_check_lane(group, 0)));
    std::vector<int> firsts(sizes.rows);
    for (size_t row = 0; row < firsts.size(); ++row) firsts[row] = out[row * kHidden];
    return firsts;
  }

  expertd_group* group;
  int rank;
  std::vector<uint16_t> x;
  std::vector<int32_t> ids;
  std::vector<std::byte> first_handle, handle;
  int32_t expert_count = -1;
  expertd_dispatch_args args{.size = sizeof args,
                             .shape = {.hidden = kHidden, .experts = 2, .topk = 1}};
};

std::vector<int> RowsFor(int rank, int tokens) {
  std::vector<int> rows;
  for (const int source : {0, 1}) {
    for (int token = rank; token < tokens; token += 2) rows.push_back(1000 * source + token);
  }
  return rows;
}

class ClientLane : public ClientLibrary {
 protected:
  ClientLane() { options_.slot_bytes = 3 << 20; }

  static void ExpectExactRows(const std::pair<Group, Group>& pair, int tokens) {
    ExactDispatch first(pair.first, 0, tokens), second(pair.second, 1, tokens);
    auto other = std::async(std::launch::async, [&] { return second.Run(); });
    EXPECT_EQ(first.Run().value(), RowsFor(0, tokens));
    EXPECT_EQ(other.get().value(), RowsFor(1, tokens));
    EXPECT_EQ(first.expert_count, tokens);
    // The send half of an early dispatch has written this table, into the first handle.
    const auto* sent = reinterpret_cast<int32_t*>(&second.handle[second.Sizes().handle_sent]);
    EXPECT_THAT(std::vector(sent + 4, sent + 8), ElementsAre(0, 1, 1, 1));
  }
};

TEST_F(ClientLane, AnExactDispatchFitsItsOutputs) {
  const auto pair = JoinPair();
  for (const int tokens : {6, kEarlyTokens, 2 * kEarlyTokens}) ExpectExactRows(pair, tokens);
}

TEST_F(ClientLane, ARankThatGivesUpAfterItsCountStaysInStep) {
  auto pair = JoinPair();
  for (const int tokens : {6, kEarlyTokens}) {
    ExactDispatch first(pair.first, 0, tokens), second(pair.second, 1, tokens);
    auto other = std::async(std::launch::async, [&] { return second.Run(); });
    EXPECT_EQ(first.Count().tokens, tokens);
    int32_t lane = -1;
    EXPECT_OK(ToStatus(expertd_free_lane(first.group, &lane)));
    EXPECT_EQ(lane, tokens == kEarlyTokens ? 1 : 0);
    EXPECT_OK(ToStatus(expertd_end_exact(first.group, 0, nullptr)));
    EXPECT_FALSE(pair.first.Quiet().ok());
    // A peer that has this rank's rows already does not notice.
    EXPECT_EQ(other.get().ok(), tokens == kEarlyTokens);
    ExpectExactRows(pair, 6);
  }
}

TEST_F(ClientLane, TheStepsOfAnExactDispatchComeInOrder) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  ExactDispatch exact(group, 0, 2);
  expertd_counts counts{};
  const auto is_refused = [](expertd_code code) {
    return Fails(ToStatus(code), StatusCode::kFailedPrecondition, {"expertd_begin_exact"});
  };
  EXPECT_TRUE(is_refused(expertd_await_counts(exact.group, 0, 0, &counts, nullptr)));
  EXPECT_TRUE(is_refused(expertd_end_exact(exact.group, 0, nullptr)));
  ASSERT_OK(ToStatus(expertd_begin_exact(exact.group, &exact.args)));
  EXPECT_TRUE(is_refused(expertd_begin_exact(exact.group, &exact.args)));
  EXPECT_TRUE(is_refused(expertd_end_exact(exact.group, 0, nullptr)));
  ASSERT_OK(group.Reset());
  EXPECT_OK(ToStatus(expertd_begin_exact(exact.group, &exact.args)));
}

TEST_F(ClientLane, AnOrderedLaneTakesNothingBetweenTheHalvesOfASplitCall) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  ASSERT_OK(ToStatus(expertd_order_lanes(group.get(), nullptr)));
  ExactDispatch split(group, 0, 0);
  split.handle.resize(split.Sizes().handle_bytes);
  split.args.handle = split.handle.data();
  split.args.launch.phase = EXPERTD_PHASE_SEND;
  ASSERT_OK(ToStatus(expertd_dispatch(group.get(), &split.args)));
  EXPECT_TRUE(Fails(group.Barrier(), StatusCode::kFailedPrecondition, {"lane 0", "receive half"}));
  EXPECT_OK(group.Barrier({.lane = 1}));
  split.args.launch.phase = EXPERTD_PHASE_RECEIVE;
  EXPECT_OK(ToStatus(expertd_dispatch(group.get(), &split.args)));
  EXPECT_OK(group.Barrier());
  EXPECT_OK(group.Quiet());
}

std::atomic<int> watched_lane = -1;

TEST_F(ClientLane, TheWatcherTakesAFailureThatNobodyAsksAboutAndMayLeave) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  ASSERT_OK(ToStatus(expertd_watch(group.get(), [](expertd_group* failed) {
    const int lane = expertd_last_error()->lane;
    EXPECT_EQ(expertd_leave(failed), EXPERTD_OK);
    watched_lane = lane;
  })));
  ExactDispatch bad(group, 0, 1);
  bad.ids[0] = 9;
  ASSERT_OK(ToStatus(expertd_count(group.get(), &bad.args)));
  EXPECT_FALSE(group.Check().ok());
  bad.args.launch.lane = 1;
  ASSERT_OK(ToStatus(expertd_count(group.get(), &bad.args)));
  ASSERT_TRUE(Eventually([] { return watched_lane >= 0; }));
  EXPECT_EQ(watched_lane, 1);
  EXPECT_TRUE(Fails(group.Ping(), {"has left"}));
}

TEST_F(ClientLane, AFailureThatTheWatcherHasYetToTellIsNotHidden) {
  static std::atomic<bool> called, released;
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  ASSERT_OK(ToStatus(expertd_watch(group.get(), [](expertd_group*) {
    called = true;
    EXPECT_TRUE(Eventually([] { return released.load(); }));
  })));
  ExactDispatch bad(group, 0, 1);
  bad.ids[0] = 9;
  ASSERT_OK(ToStatus(expertd_count(group.get(), &bad.args)));
  ASSERT_TRUE(Eventually([] { return called.load(); }));
  EXPECT_EQ(expertd_check_lane(group.get(), 1), EXPERTD_OK);
  EXPECT_NE(expertd_check_lane(group.get(), 0), EXPERTD_OK);
  released = true;
  EXPECT_OK(group.Check());
}

TEST_F(ClientLane, AWindowHasTheSizeThatWasForetold) {
  options_.size = sizeof options_;
  options_.pipe_bytes = 1 << 20;
  uint64_t bytes = 0;
  ASSERT_OK(ToStatus(expertd_window_bytes(&options_, 1, &bytes)));
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  expertd_group_info info{.size = sizeof info};
  ASSERT_OK(ToStatus(expertd_get_info(group.get(), &info)));
  EXPECT_EQ(info.window_bytes, bytes);
}

TEST(ClientSizes, ScalesHaveTheShapeOfTheirLayout) {
  expertd_dispatch_args args{
      .size = sizeof args,
      .shape = {EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_CAST_FP8_POW2, 768, 7, 2, 100}};
  expertd_sizes sizes{.size = sizeof sizes};
  const auto scales = [&](expertd_scale_layout layout) {
    args.scale_layout = layout;
    EXPECT_OK(ToStatus(expertd_get_sizes(&args, 1, 2, &sizes)));
    std::vector<int64_t> both(sizes.scale_shape, sizes.scale_shape + sizes.scale_dims);
    both.insert(both.end(), sizes.scale_strides, sizes.scale_strides + sizes.scale_dims);
    return both;
  };
  EXPECT_THAT(scales(EXPERTD_SCALES_BY_ROW), ElementsAre(3, 200, 6, 1200, 6, 1));
  EXPECT_THAT(scales(EXPERTD_SCALES_BY_COLUMN), ElementsAre(3, 200, 6, 1200, 1, 200));
  EXPECT_THAT(scales(EXPERTD_SCALES_UE8M0), ElementsAre(3, 200, 2, 400, 1, 200));
  EXPECT_THAT(scales(EXPERTD_SCALES_TILED), ElementsAre(3, 2, 6, 32, 4, 1536, 768, 128, 4, 1));
  EXPECT_EQ(sizes.first_expert, 4);
  EXPECT_EQ(sizes.row_bytes, 768);
}

#ifdef PROFILER
// NVTX looks for a profiler only once, so this runs in a new process.
TEST(ClientProfileDeathTest, CallsShowByName) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto profile = [] {
    setenv("NVTX_INJECTION64_PATH", PROFILER, 1);
    expertd_dispatch(nullptr, nullptr);
    expertd_combine(nullptr, nullptr);
    _exit(0);
  };
  EXPECT_EXIT(profile(), testing::ExitedWithCode(0), "<expertd_dispatch><expertd_combine>");
}
#endif

}  // namespace
}  // namespace expertd::test
