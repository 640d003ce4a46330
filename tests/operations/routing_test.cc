// Routings and token counts at the edges.
#include <algorithm>

#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

/// Both sizes of batch, since the expert layout combines small ones in another way.
constexpr std::array kBatchSizes = {kMaxRawTokens, kMaxRawTokens + 1};

void SetIds(Batch& batch, int rank, int token, const std::vector<int32_t>& ids) {
  std::ranges::copy(ids, batch.ids[rank].begin() + token * std::ssize(ids));
}

void OneRankHasNoTokens(Rank& rank, expertd_layout layout) {
  for (int empty = 0; empty < rank.ranks(); ++empty) {
    Batch batch = SmallBatch(rank, layout, empty, kBatchSizes[empty % 2]);
    batch.ids[empty].clear();
    EXPECT_TRUE(RoundTrip(rank, batch, {.memory = kMemories[empty % 2], .split = empty == 2}));
  }
}

void NoRankHasTokens(Rank& rank, expertd_layout layout) {
  const Batch batch = SmallBatch(rank, layout, 1, 0);
  EXPECT_TRUE(RoundTrip(rank, batch));
  EXPECT_TRUE(RoundTrip(rank, batch, {.split = true, .spare_rows = 0, .x_weights = true}));
}

void ARankReceivesNothing(Rank& rank, expertd_layout layout) {
  Batch batch = SmallBatch(rank, layout);
  for (std::vector<int32_t>& ids : batch.ids) {
    std::ranges::replace_if(
        ids, [&](int id) { return batch.RankOf(id) == 1; }, 0);
  }
  EXPECT_TRUE(RoundTrip(rank, batch, {.spare_rows = 0, .x_weights = true}));
  batch.ids[1].clear();
  EXPECT_TRUE(
      RoundTrip(rank, batch, {.memory = Memory::kHeap, .spare_rows = 0, .x_weights = true}));
}

void TokensThatGoNowhere(Rank& rank, expertd_layout layout) {
  for (const int tokens : kBatchSizes) {
    Batch batch = SmallBatch(rank, layout, 2, tokens);
    SetIds(batch, 0, 0, {-1, -1, -1, -1});
    SetIds(batch, 0, tokens - 1, {-1, -1, -1, -1});
    std::ranges::fill(batch.ids[1], -1);
    EXPECT_TRUE(RoundTrip(rank, batch, {.bias0 = tokens % 2 == 0}));
  }
}

void AnExpertNamedTwice(Rank& rank, expertd_layout layout) {
  for (const int tokens : kBatchSizes) {
    Batch batch = SmallBatch(rank, layout, 3, tokens);
    for (int source = 0; source < rank.ranks(); ++source) {
      batch.ids[source].resize(tokens * 4L);
      for (int token = 0; token < tokens; ++token) SetIds(batch, source, token, {3, 3, 7, -1});
    }
    SetIds(batch, 1, 1, {7, 3, 7, 3});
    SetIds(batch, 1, 2, {3, 3, 3, 3});
    EXPECT_TRUE(RoundTrip(rank, batch, {.spare_rows = 0}));
    EXPECT_TRUE(RoundTrip(rank, batch, {.split = true, .weighted = false}));
  }
}

void EveryTokenPicksTheSameExperts(Rank& rank, expertd_layout layout) {
  for (const int tokens : {kMaxRawTokens, 128, kMaxPushedTokens + 44}) {
    const Batch batch = BatchOf({layout, EXPERTD_FORMAT_CAST_FP8, 256, 32, 8},
                                std::vector(rank.ranks(), tokens), Routing::kSame);
    EXPECT_TRUE(RoundTrip(rank, batch, {.split = tokens == 128, .spare_rows = 0}));
  }
}

void UnevenAndTooFewExperts(Rank& rank, expertd_layout layout) {
  for (const int experts : {1, rank.ranks() - 1, rank.ranks() + 1, 4 * rank.ranks() - 1}) {
    const Batch batch = BatchOf({layout, EXPERTD_FORMAT_CAST_FP8, 72, experts, 3},
                                UpTo(rank, kBatchSizes[experts % 2]), Routing::kRagged);
    EXPECT_TRUE(RoundTrip(rank, batch));
  }
}

/// Ranks on either side of the threshold meet in one operation.
void SomeRanksPushAndOthersPull(Rank& rank) {
  const std::vector tokens = {kMaxPushedTokens + 1, kMaxPushedTokens, 1};
  for (const expertd_format format : kFormats) {
    const Batch batch =
        BatchOf({EXPERTD_LAYOUT_EXPERT, format, 200, 12, 4}, tokens, Routing::kSkewed);
    EXPECT_TRUE(RoundTrip(rank, batch, {.split = format % 2 == 1}));
  }
}

void CountsComeWithoutRows(Rank& rank, expertd_layout layout) {
  for (const int tokens : {0, 9, 700}) {
    const Batch batch = BatchOf({.layout = layout, .hidden = 64, .experts = 13, .topk = 4},
                                UpTo(rank, tokens), Routing::kRagged);
    Dispatch dispatch(rank, batch, {.id_type = EXPERTD_IDS_INT64, .spare_rows = 0});
    EXPECT_OK(dispatch.Count());
    EXPECT_OK(dispatch.Run());
  }
}

TEST_P(Operations, Routings) {
  RunCases({.ranks = 3},
           {CASE(OneRankHasNoTokens), CASE(NoRankHasTokens), CASE(ARankReceivesNothing),
            CASE(TokensThatGoNowhere), CASE(AnExpertNamedTwice),
            CASE(EveryTokenPicksTheSameExperts), CASE(UnevenAndTooFewExperts),
            CASE(SomeRanksPushAndOthersPull), CASE(CountsComeWithoutRows)});
}

}  // namespace
}  // namespace expertd::test
