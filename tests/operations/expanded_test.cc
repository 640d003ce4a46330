// The expanded layout, opaque rows, the NVFP4 cast, tiled scales and the orders of sums.
#include "tests/operations/sparse_rows.h"
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

constexpr auto kExpanded = EXPERTD_LAYOUT_EXPANDED;
constexpr std::array kAllLayouts = {EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT, kExpanded};

Batch AlignedBatch(const Rank& rank, int alignment, int largest_batch = 20, uint64_t seed = 1,
                   expertd_format format = EXPERTD_FORMAT_CAST_FP8) {
  Batch batch = BatchOf({kExpanded, format, 272, 4 * rank.ranks() - 1, 4},
                        UpTo(rank, largest_batch), Routing::kRagged, seed);
  batch.alignment = alignment;
  return batch;
}

void EachAlignmentAndPadding(Rank& rank) {
  int turn = rank.id();
  for (const int alignment : {0, 1, 3, 128}) {
    for (const int tokens : {kMaxRawTokens, kMaxRawTokens + 1, kMaxPushedTokens + 1}) {
      ++turn;
      const auto format = tokens > kMaxPushedTokens ? EXPERTD_FORMAT_FP8 : EXPERTD_FORMAT_CAST_FP8;
      EXPECT_TRUE(RoundTrip(rank, AlignedBatch(rank, alignment, tokens, alignment, format),
                            {.memory = kMemories[turn % 2],
                             .split = turn % 5 == 0,
                             .scale_layout = static_cast<expertd_scale_layout>(turn / 2 % 2),
                             .spare_rows = turn % 4 * 20,
                             .padding = static_cast<expertd_padding>((turn + turn / 3) % 3),
                             .weighted = alignment != 3,
                             .x_weights = alignment != 1}));
    }
  }
}

void EachPaddingOfALargeOutput(Rank& rank) {
  const Batch batch = AlignedBatch(rank, 7);
  const auto spare_rows = static_cast<int>(SparseRows::kLeastBytes / batch.out_row_bytes());
  for (const auto padding :
       {EXPERTD_PADDING_NONE, EXPERTD_PADDING_ZERO, EXPERTD_PADDING_ZERO_ALL}) {
    EXPECT_TRUE(RoundTrip(rank, batch, {.spare_rows = spare_rows, .padding = padding}));
  }
}

/// Each call's outputs are filled with garbage before it.
void ZeroPaddingWithAReusedHandle(Rank& rank) {
  // Rows of more than a stage, and rows that bulk stores cannot address.
  for (const int hidden : {7168, 136}) {
    Batch batch = AlignedBatch(rank, 8);
    Dispatch first(rank, batch);
    EXPECT_OK(first.Run());
    batch.seed = 2;
    batch.shape.hidden = hidden;
    batch.shape.format = hidden == 136 ? EXPERTD_FORMAT_FP8 : EXPERTD_FORMAT_BF16;
    Dispatch again(rank, batch, {.padding = EXPERTD_PADDING_ZERO}, &first);
    EXPECT_OK(again.Run());
    EXPECT_OK(Combine(again).Run());
  }
}

void AReusedHandleKeepsItsAlignment(Rank& rank) {
  Dispatch first(rank, AlignedBatch(rank, 8));
  EXPECT_OK(first.Run());
  Dispatch again(rank, AlignedBatch(rank, rank.id() == 1 ? 4 : 8), {}, &first);
  EXPECT_TRUE(Fails(again.Complete(), {"alignment was 8, not 4", RankName(1)}));
  EXPECT_OK(again.VerifyFailed());
}

void CountsTellTheCapacity(Rank& rank) {
  for (const expertd_layout layout : {EXPERTD_LAYOUT_TOKEN, kExpanded}) {
    Batch batch = AlignedBatch(rank, 16);
    batch.shape.layout = layout;
    Dispatch dispatch(rank, batch, {.spare_rows = 0, .padding = EXPERTD_PADDING_ZERO_ALL});
    EXPECT_OK(dispatch.Count());
    EXPECT_OK(dispatch.Run());
  }
}

void ThePaddingMustFitToo(Rank& rank) {
  const bool tight = rank.id() == 1;
  Dispatch dispatch(rank, AlignedBatch(rank, 64),
                    {.spare_rows = tight ? -1 : 0, .padding = EXPERTD_PADDING_ZERO});
  if (tight) {
    EXPECT_TRUE(Fails(dispatch.Complete(), absl::StatusCode::kResourceExhausted, {"capacity"}));
    EXPECT_OK(dispatch.VerifyFailed());
  } else {
    EXPECT_OK(dispatch.Run());
  }
}

void ACombineNeedsTheLastRowButNotItsPadding(Rank& rank) {
  Dispatch dispatch(rank, AlignedBatch(rank, 64), {.spare_rows = 0});
  EXPECT_OK(dispatch.Run());
  const std::vector ends = reference::MakePlan(dispatch.batch(), rank.id()).expert_ends;
  Combine combine(dispatch);
  combine.args().capacity = ends[ends.size() / 2 - 1];
  EXPECT_LT(combine.args().capacity, dispatch.args().capacity);
  EXPECT_OK(combine.Run());
  if (rank.id() == 1) --combine.args().capacity;
  EXPECT_TRUE(Fails(combine.Complete(), {"capacity", RankName(1)}));
  EXPECT_OK(combine.VerifyFailed());
}

void ARankWithoutExpertsOrTokens(Rank& rank) {
  std::vector<int> tokens(rank.ranks(), 9);
  tokens.back() = 0;
  Batch batch = BatchOf({kExpanded, EXPERTD_FORMAT_BF16, 8, rank.ranks() - 1, 2}, tokens);
  batch.alignment = 4;
  for (const int spare : {0, 5}) {
    EXPECT_TRUE(
        RoundTrip(rank, batch,
                  {.spare_rows = spare, .padding = EXPERTD_PADDING_ZERO_ALL, .x_weights = true}));
  }
}

void OpaqueRows(Rank& rank) {
  for (const expertd_layout layout : kAllLayouts) {
    // No scales; NVFP4 of 2,880 values; MXFP8 of 7,168.
    for (const auto& [bytes, words] : {std::pair{24, 0}, {1440, 45}, {7168, 56}}) {
      const Batch batch =
          BatchOf({layout, EXPERTD_FORMAT_BYTES, bytes, 7, 3, 0, words}, UpTo(rank, 9));
      const auto scales = words == 56 ? EXPERTD_SCALES_TILED : EXPERTD_SCALES_BY_ROW;
      EXPECT_OK(Dispatch(rank, batch, {.memory = kMemories[rank.id() % 2], .scale_layout = scales})
                    .Run());
    }
  }
}

void TheNvfp4Cast(Rank& rank) {
  for (const expertd_layout layout : kAllLayouts) {
    for (const auto& [hidden, tokens] : {std::pair{16, 70}, {2896, 9}, {7168, 40}}) {
      Batch batch = BatchOf({layout, EXPERTD_FORMAT_CAST_NVFP4, hidden, 4, 3}, UpTo(rank, tokens),
                            Routing::kUniform, tokens + layout);
      batch.special_values = true;
      const auto scales = rank.id() == 0 ? EXPERTD_SCALES_BY_ROW : EXPERTD_SCALES_TILED;
      EXPECT_OK(Dispatch(rank, batch, {.split = rank.id() == 1, .scale_layout = scales}).Run());
    }
  }
}

void EachOrderOfSums(Rank& rank) {
  for (const expertd_layout layout : kAllLayouts) {
    for (const expertd_sum sum : {EXPERTD_SUM_BIASES_FIRST, EXPERTD_SUM_ROUND_ONCE}) {
      for (const int tokens : {kMaxRawTokens, 60}) {
        Batch batch = BatchOf({layout, EXPERTD_FORMAT_BF16, 1032, 10, 6}, UpTo(rank, tokens),
                              Routing::kRagged);
        batch.sum = sum;
        EXPECT_TRUE(RoundTrip(rank, batch,
                              {.split = rank.id() == 1 && tokens == 60,
                               .weighted = rank.id() != 2,
                               .bias0 = rank.id() != 1,
                               .bias1 = rank.id() == 0,
                               .x_weights = true}));
      }
    }
  }
}

void RanksAgreeOnTheOrder(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT));
  EXPECT_OK(dispatch.Run());
  Combine combine(dispatch);
  if (rank.id() == 1) combine.args().sum = EXPERTD_SUM_ROUND_ONCE;
  EXPECT_TRUE(Fails(combine.Complete(), {"sum is", "round once", "biases last"}));
  EXPECT_OK(combine.VerifyFailed());
}

void BadFieldsAreRefused(Rank& rank) {
  Dispatch call(rank, AlignedBatch(rank, 4));
  const auto good = call.args();
  const auto expect_refusal = [&](const char* words, auto change) {
    change(call.args());
    EXPECT_TRUE(Fails(call.Issue(), {words}));
    call.args() = good;
  };
  expect_refusal("alignment is 4097", [](auto& args) { args.alignment = 4097; });
  expect_refusal("alignment is -1", [](auto& args) { args.alignment = -1; });
  expect_refusal("padding is 3",
                 [](auto& args) { args.padding = static_cast<expertd_padding>(3); });
  expect_refusal("padding is 1", [](auto& args) {
    args.shape.layout = EXPERTD_LAYOUT_TOKEN;
    args.padding = EXPERTD_PADDING_ZERO;
  });
  expect_refusal("out_ids is given", [](auto& args) { args.out_ids = args.out; });
  expect_refusal("x_scales is missing",
                 [](auto& a) { a.shape.format = EXPERTD_FORMAT_CAST_NVFP4; });
  expect_refusal("hidden is 264", [](auto& args) {
    args.shape.format = EXPERTD_FORMAT_CAST_NVFP4;
    args.shape.hidden = 264;
  });
  EXPECT_OK(call.Run());
}

TEST_P(Operations, ExpandedLayout) {
  RunCases({}, {CASE(EachAlignmentAndPadding), CASE(EachPaddingOfALargeOutput),
                CASE(ZeroPaddingWithAReusedHandle), CASE(AReusedHandleKeepsItsAlignment),
                CASE(CountsTellTheCapacity), CASE(ThePaddingMustFitToo),
                CASE(ACombineNeedsTheLastRowButNotItsPadding), CASE(ARankWithoutExpertsOrTokens),
                CASE(OpaqueRows), CASE(TheNvfp4Cast), CASE(EachOrderOfSums),
                CASE(RanksAgreeOnTheOrder), CASE(BadFieldsAreRefused)});
}

TEST_P(Operations, ExpandedLayoutInRounds) {
  RunGroups(GetParam(), {{.slot_bytes = kMinSlotBytes}}, [](Rank& rank) {
    for (const expertd_sum sum : {EXPERTD_SUM_BIASES_LAST, EXPERTD_SUM_ROUND_ONCE}) {
      for (const int tokens : {kMaxRawTokens, 700}) {
        Batch batch = AlignedBatch(rank, 128, tokens, sum, EXPERTD_FORMAT_BF16);
        batch.shape.max_tokens = 0;
        batch.sum = sum;
        EXPECT_TRUE(RoundTrip(rank, batch,
                              {.memory = kMemories[rank.id() % 2],
                               .padding = EXPERTD_PADDING_ZERO,
                               .x_weights = true}));
      }
    }
  });
}

}  // namespace
}  // namespace expertd::test
