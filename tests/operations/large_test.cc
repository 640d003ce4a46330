// Offsets that do not fit 31 or 32 bits. The buffers are sparse, so few of their pages are touched.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

constexpr uint64_t kGiB = uint64_t{1} << 30;

/// 4.3 GiB of `out` and of combine's `x`, with used rows around 2 GiB and 4 GiB and at the end.
void AnExpertLayoutPast4GiB(Rank& rank) {
  const std::vector<int> tokens = rank.ranks() == 1 ? std::vector{3} : std::vector{3, 2};
  Batch batch = BatchOf({EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, 32768, 1100, 4, 64}, tokens);
  batch.ids[0] = {255, 256, 511, 512, 549, 1099, 0, 806, 1062, 1061, 805, 512};
  for (const bool split : {false, true}) {
    Dispatch dispatch(rank, batch, {.memory = kMemories[split ? 0 : 1], .split = split});
    EXPECT_OK(dispatch.Run());
    EXPECT_OK(Combine(dispatch, batch, {.memory = kMemories[split ? 1 : 0], .split = split}).Run());
  }
}

void RowsOfXThatSpan4GiB(Rank& rank, expertd_layout layout) {
  constexpr int kTokens = 67;
  const Batch batch = BatchOf({.layout = layout, .hidden = 520, .experts = 4, .topk = 2},
                              std::vector(rank.ranks(), kTokens));
  const std::vector<uint8_t> rows = reference::MakeInputs(batch, rank.id()).x;
  const int64_t row_bytes = batch.in_row_bytes();
  for (const Memory memory : {Memory::kOutside, Memory::kHeap}) {
    ASSERT_OK_AND_ASSIGN(const Mapping x, rank.Take(memory, kTokens * kMaxStride));
    for (int token = 0; token < kTokens; ++token) {
      EXPECT_OK(rank.Copy(x.get() + token * kMaxStride, &rows[token * row_bytes], row_bytes));
    }
    Dispatch dispatch(rank, batch);
    dispatch.args().x = x.get();
    dispatch.args().x_stride = kMaxStride;
    EXPECT_OK(dispatch.Run());
  }
}

/// Lane 1 has the slots that lie past 2 GiB and 4 GiB of the window.
void BuffersFarIntoTheirRegions(Rank& rank, expertd_layout layout) {
  for (const Memory memory : {Memory::kOutside, Memory::kHeap}) {
    for (const uint64_t boundary : {2 * kGiB, 4 * kGiB}) {
      ASSERT_OK_AND_ASSIGN(const Mapping filler, rank.Take(memory, boundary - 4096));
      EXPECT_TRUE(
          RoundTrip(rank, SmallBatch(rank, layout, boundary), {.memory = memory, .lane = 1}));
    }
  }
}

TEST_P(Long, OffsetsPast2And4GiB) {
  // Staging doubles a window, and the daemon refuses CPU windows that exceed the machine's memory.
  const bool alone = GetParam().staged && GetParam().backend == EXPERTD_BACKEND_CPU;
  RunCases(
      {.ranks = alone ? 1 : 2, .slot_bytes = 600 << 20, .arena_bytes = 4 * kGiB + kGiB / 2},
      {CASE(AnExpertLayoutPast4GiB), CASE(RowsOfXThatSpan4GiB), CASE(BuffersFarIntoTheirRegions)});
}

}  // namespace
}  // namespace expertd::test
