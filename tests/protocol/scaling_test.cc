// The table of docs/developing/protocols.md is what the layout code gives.

#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

#include "absl/strings/str_format.h"
#include "kernels/abi/geometry.h"
#include "kernels/host/commands.h"

namespace expertd::test {
namespace {

constexpr int kRanksOfNode = 8;

int64_t WindowMib(int ranks, uint64_t slot_bytes) {
  WindowLayout layout = MakeWindowLayout(ranks, slot_bytes, 0).value();
  layout.nodes = ranks / kRanksOfNode;
  return static_cast<int64_t>(layout.bytes() >> 20);
}

Shape DecodeOn(int ranks) {
  return {Layout::kExpert, Format::kCastFp8, 7168, std::max(256, ranks), 8, 128};
}

/// The largest `max_tokens` up to which a dispatch, and a combine, goes direct.
std::string MostDirect(int ranks, Layout layout) {
  const auto most = [&](Op op) {
    Shape shape = DecodeOn(ranks);
    shape.layout = layout;
    for (shape.max_tokens = 1;; ++shape.max_tokens) {
      const View view{
          .layout = {ranks, SlotBytesFor(shape, ranks).value(), 0, ranks / kRanksOfNode}};
      if (!Geometry::For(view, {.op = op, .shape = shape}).low_latency) return shape.max_tokens - 1;
    }
  };
  return absl::StrFormat("%d / %d", most(Op::kDispatch), most(Op::kCombine));
}

std::string RowFor(int ranks) {
  const Shape decode = DecodeOn(ranks);
  const SlotLayout packed = SlotLayout::For(decode, ranks, false, true);
  const uint64_t default_slot = MakeWindowLayout(ranks, 0, 0).value().slot_bytes;
  return absl::StrFormat("| %d | %d | %d | %d | %s | %s |\n", ranks, WindowMib(ranks, 0),
                         packed.tokens_in(default_slot, 1),
                         WindowMib(ranks, SlotBytesFor(decode, ranks).value()),
                         MostDirect(ranks, Layout::kExpert), MostDirect(ranks, Layout::kToken));
}

TEST(Scaling, ADecodeWindowIsNoLargerThanDeepEps) {
  // It has four buffers, with a BF16 row and its scales for each expert and token.
  constexpr int64_t kDeepEpBytes = int64_t{4} * 256 * 128 * (2 * 7168 + 4 * 7168 / 128);
  for (const int ranks : {16, 32}) {
    EXPECT_LE(WindowMib(ranks, SlotBytesFor(DecodeOn(ranks), ranks).value()), kDeepEpBytes >> 20)
        << ranks;
  }
}

TEST(Scaling, TheDocsHaveTheLayoutsFigures) {
  std::string table;
  for (int ranks = 16; ranks <= kMaxRanks; ranks *= 2) table += RowFor(ranks);
  std::stringstream page;
  page << std::ifstream(EXPERTD_DOCS "/developing/protocols.md").rdbuf();
  EXPECT_NE(page.str().find(table), std::string::npos) << "the table should read:\n" << table;
}

}  // namespace
}  // namespace expertd::test
