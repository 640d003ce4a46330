// Formats, scales, strides, kinds of memory, and what combine can add.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

void EveryFormatAndScaleLayout(Rank& rank, expertd_layout layout) {
  for (const expertd_format format : kFormats) {
    for (const auto scales :
         {EXPERTD_SCALES_BY_ROW, EXPERTD_SCALES_BY_COLUMN, EXPERTD_SCALES_UE8M0}) {
      if (format == EXPERTD_FORMAT_BF16 && scales != EXPERTD_SCALES_BY_ROW) continue;
      if (scales == EXPERTD_SCALES_UE8M0 && format != EXPERTD_FORMAT_CAST_FP8_POW2) continue;
      // 23 scales, the last for 64 values.
      const Batch batch = BatchOf({layout, format, 2880, 6, 3}, UpTo(rank, 19), Routing::kRagged);
      EXPECT_OK(Dispatch(rank, batch, {.scale_layout = scales}).Run())
          << "format " << format << ", scale layout " << scales;
    }
  }
}

void OtherScaleCounts(Rank& rank, expertd_layout layout) {
  for (const int words : {1, 37}) {
    const Batch batch = BatchOf({layout, EXPERTD_FORMAT_FP8, 512, 6, 3, 0, words}, UpTo(rank, 9));
    EXPECT_TRUE(RoundTrip(rank, batch, {.memory = kMemories[rank.id() % 2]}));
  }
}

void ZerosInfAndNan(Rank& rank, expertd_layout layout) {
  for (const auto format :
       {EXPERTD_FORMAT_BF16, EXPERTD_FORMAT_CAST_FP8, EXPERTD_FORMAT_CAST_FP8_POW2}) {
    const bool pow2 = format == EXPERTD_FORMAT_CAST_FP8_POW2;
    Batch batch = BatchOf({layout, format, 392, 6, 3}, UpTo(rank, pow2 ? 16 : 32));
    batch.special_values = true;
    const auto scales = pow2 && rank.id() == 0 ? EXPERTD_SCALES_UE8M0 : EXPERTD_SCALES_BY_ROW;
    EXPECT_TRUE(RoundTrip(rank, batch, {.scale_layout = scales}));
  }
}

/// Each rank has another stride and order of scales; rows in the heap are read where they lie.
void StridedAndBarelyAligned(Rank& rank, expertd_layout layout) {
  constexpr std::array kOrders = {ScaleOrder::kPaddedRows, ScaleOrder::kByColumn,
                                  ScaleOrder::kDense};
  for (const Memory memory : {Memory::kOutside, Memory::kHeap}) {
    for (const auto format : {EXPERTD_FORMAT_BF16, EXPERTD_FORMAT_FP8, EXPERTD_FORMAT_CAST_FP8}) {
      const int unit = format == EXPERTD_FORMAT_FP8 ? 8 : 16;
      EXPECT_TRUE(RoundTrip(rank, BatchOf({layout, format, 384, 9, 3}, UpTo(rank, 23)),
                            {.memory = memory,
                             .tight = true,
                             .id_type = rank.id() == 1 ? EXPERTD_IDS_INT64 : EXPERTD_IDS_INT32,
                             .x_padding = unit * (1 + rank.id()),
                             .x_scales = kOrders[rank.id() % 3],
                             .bias0 = true,
                             .x_weights = true}));
    }
  }
}

void Int64IdsAndNoOptionalBuffers(Rank& rank, expertd_layout layout) {
  const Batch batch =
      BatchOf({layout, EXPERTD_FORMAT_CAST_FP8, 128, 9, 5}, UpTo(rank, 40), Routing::kRagged);
  EXPECT_TRUE(RoundTrip(rank, batch, {.id_type = EXPERTD_IDS_INT64, .spare_rows = 50}));
  EXPECT_TRUE(RoundTrip(rank, batch, {.bare = true, .weighted = false}));
}

void EveryKindOfMemory(Rank& rank, expertd_layout layout) {
  for (const Memory memory : kMemories) {
    EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, layout), {.memory = memory, .clobber = true}));
  }
  EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, layout, 2),
                        {.memory = kMemories[(rank.id() + 1) % 4], .clobber = true}));
}

/// One dispatch serves them all. Each rank takes the choices in another order.
void WeightsAndBiases(Rank& rank, expertd_layout layout) {
  for (const int tokens : {kMaxRawTokens, 45}) {
    Batch batch = BatchOf({.layout = layout, .hidden = 520, .experts = 9, .topk = 6},
                          UpTo(rank, tokens), Routing::kRagged);
    Dispatch dispatch(rank, batch);
    EXPECT_OK(dispatch.Run());
    for (int step = 0; step < 8; ++step) {
      const int choice = step + 3 * rank.id();
      ++batch.seed;
      Combine combine(dispatch, batch,
                      {.memory = kMemories[step / 4],
                       .split = step % 3 == 2,
                       .weighted = (choice & 1) != 0,
                       .bias0 = (choice & 2) != 0,
                       .bias1 = (choice & 4) != 0,
                       .x_weights = step % 2 == 1});
      EXPECT_OK(combine.Run()) << tokens << " tokens, step " << step;
    }
  }
}

void CombineWithAnotherHiddenSize(Rank& rank, expertd_layout layout) {
  Batch batch = SmallBatch(rank, layout);
  Dispatch dispatch(rank, batch);
  EXPECT_OK(dispatch.Run());
  for (const int hidden : {8, 1032}) {
    batch.shape.hidden = hidden;
    EXPECT_OK(Combine(dispatch, batch, {}).Run());
  }
}

TEST_P(Operations, Formats) {
  RunCases({.ranks = 3, .sms = 3},
           {CASE(EveryFormatAndScaleLayout), CASE(OtherScaleCounts), CASE(ZerosInfAndNan),
            CASE(StridedAndBarelyAligned), CASE(Int64IdsAndNoOptionalBuffers),
            CASE(EveryKindOfMemory), CASE(WeightsAndBiases), CASE(CombineWithAnotherHiddenSize)});
}

}  // namespace
}  // namespace expertd::test
