// Real models' shapes, and the largest and smallest that the interface allows.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

struct Model {
  const char* name;
  int hidden;
  int experts;
  int topk;
};

constexpr Model kModels[] = {
    {"DeepSeek-V3", 7168, 256, 8}, {"Kimi-K2", 7168, 384, 8},  {"Qwen3-235B", 4096, 128, 8},
    {"Qwen3-30B", 2048, 128, 8},   {"Qwen3.5", 4096, 512, 10}, {"gpt-oss", 2880, 128, 4},
    {"GLM-5", 6144, 256, 8},       {"Kimi-K3", 3584, 896, 16}, {"Nemotron-3", 1024, 512, 22},
    {"Gemma-4", 2816, 128, 8},     {"OLMoE", 2048, 64, 8},     {"Qwen1.5-MoE", 2048, 60, 4},
};

constexpr Model kExtremes[] = {
    {"least hidden", 8, 16, 4},    {"hidden 16", 16, 16, 1},         {"hidden 24", 24, 16, 22},
    {"hidden 16384", 16384, 8, 2}, {"most hidden", 32768, 8, 3},     {"most experts", 40, 4096, 32},
    {"most top-k", 264, 32, 32},   {"just under most", 32760, 7, 2},
};

/// Few tokens in BF16 outside the window, then more tokens cast to FP8 within it.
void BothWays(Rank& rank, expertd_layout layout, const Model& model) {
  SCOPED_TRACE(model.name);
  expertd_shape shape = {layout, EXPERTD_FORMAT_BF16, model.hidden, model.experts, model.topk};
  EXPECT_TRUE(RoundTrip(rank, BatchOf(shape, UpTo(rank, 3))));
  shape.format = EXPERTD_FORMAT_CAST_FP8;
  EXPECT_TRUE(RoundTrip(rank, BatchOf(shape, UpTo(rank, kMaxRawTokens + 1), Routing::kSkewed),
                        {.memory = Memory::kHeap}));
}

void Models(Rank& rank, expertd_layout layout) {
  for (const Model& model : kModels) BothWays(rank, layout, model);
}

void Extremes(Rank& rank, expertd_layout layout) {
  for (const Model& model : kExtremes) BothWays(rank, layout, model);
}

/// FP8 rows whose length is no multiple of 16 bytes.
void ShortFp8Rows(Rank& rank, expertd_layout layout) {
  for (const int hidden : {8, 24, 2888}) {
    const Batch batch = BatchOf({layout, EXPERTD_FORMAT_FP8, hidden, 8, 3}, UpTo(rank, 21));
    EXPECT_TRUE(RoundTrip(rank, batch, {.memory = kMemories[rank.id() % 2]}));
  }
}

void PrefillAndDecodeAlternate(Rank& rank) {
  for (int step = 0; step < 4; ++step) {
    Batch prefill = BatchOf({EXPERTD_LAYOUT_TOKEN, kFormats[step], 512 + 8 * step, 24, 6},
                            UpTo(rank, 500 - 90 * step), Routing::kSkewed, step);
    prefill.shape.max_tokens = 0;
    EXPECT_TRUE(RoundTrip(rank, prefill, {.memory = kMemories[step % 2]}));
    const Batch decode = BatchOf({EXPERTD_LAYOUT_EXPERT, kFormats[3 - step], 1024, 16, 4},
                                 UpTo(rank, 1 + 9 * step), Routing::kUniform, step);
    EXPECT_TRUE(RoundTrip(rank, decode, {.split = step == 1}));
  }
}

TEST_P(Operations, Shapes) {
  RunCases({.ranks = 4, .sms = 4, .arena_bytes = 256 << 20},
           {CASE(Models), CASE(Extremes), CASE(ShortFp8Rows), CASE(PrefillAndDecodeAlternate)});
}

}  // namespace
}  // namespace expertd::test
