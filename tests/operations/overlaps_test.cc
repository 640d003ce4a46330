// Outputs that share memory with inputs: the result is right, or the call says why not.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

constexpr uint64_t kSlotBytes = 64 << 10;

uint64_t RowBytes(const Call& call) { return uint64_t{2} * call.batch().shape.hidden; }

/// Runs the combine with `out` at the start of a copy of `x`, and moves the sums to where it
/// checks.
absl::Status CombineInPlace(Combine& combine) {
  Rank& rank = combine.rank();
  expertd_combine_args& args = combine.args();
  const expertd_combine_args own = args;
  const uint64_t bytes =
      reference::OutputRows(combine.batch(), rank.id(), args.capacity) * RowBytes(combine);
  EXPERTD_ASSIGN_OR_RETURN(const Mapping shared, rank.Take(combine.options().memory, bytes));
  EXPERTD_RETURN_IF_ERROR(rank.Copy(shared.get(), own.x, bytes));
  args.x = args.out = shared.get();
  const absl::Status status = combine.Complete();
  args = own;
  EXPERTD_RETURN_IF_ERROR(status);
  EXPERTD_RETURN_IF_ERROR(rank.Copy(own.out, shared.get(), own.tokens * RowBytes(combine)));
  return combine.Verify();
}

/// Every rank gets more rows than it sends, so none of those is left in `out`.
void OneRoundGoesInPlace(Rank& rank) {
  const Batch batch = BatchOf(
      {.hidden = 136, .experts = 2 * rank.ranks(), .topk = 2 * rank.ranks()}, UpTo(rank, 40));
  for (const Memory memory : {Memory::kOutside, Memory::kHeap}) {
    Dispatch dispatch(rank, batch, {.memory = memory});
    expertd_dispatch_args& args = dispatch.args();
    EXPECT_OK(rank.Copy(args.out, args.x, args.tokens * RowBytes(dispatch)));
    args.x = args.out;
    EXPECT_OK(dispatch.Run());
    Combine combine(dispatch);
    EXPECT_OK(CombineInPlace(combine));
  }
}

void SumsOverwriteTheExpertsRows(Rank& rank) {
  for (const int tokens : {kMaxRawTokens, kMaxRawTokens + 1}) {
    Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT, 1, tokens));
    EXPECT_OK(dispatch.Run());
    Combine combine(dispatch);
    EXPECT_OK(CombineInPlace(combine));
  }
}

void SeveralRoundsCannotGoInPlace(Rank& rank) {
  const Batch batch = SmallBatch(rank, EXPERTD_LAYOUT_TOKEN, 1, 300);
  Dispatch dispatch(rank, batch, {.memory = Memory::kHeap});
  expertd_dispatch_args in_place = dispatch.args();
  in_place.x = in_place.out;
  if (rank.id() == 0) {
    EXPECT_TRUE(Fails(rank.group().Dispatch(in_place), {"refused", "overlaps", "300 tokens"}));
  }
  EXPECT_OK(dispatch.Run());

  // Only the handle tells rank 2 that rank 0 has more tokens than a round.
  Combine combine(dispatch);
  const absl::Status status = rank.id() == 2 ? CombineInPlace(combine) : combine.Complete();
  EXPECT_TRUE(Fails(status, {RankName(2), "overlaps", "300 tokens"}));
  EXPECT_OK(Combine(dispatch).Run());
}

void ABiasMayBeTheOutput(Rank& rank, expertd_layout layout) {
  Dispatch dispatch(rank, SmallBatch(rank, layout), {.bias0 = true});
  EXPECT_OK(dispatch.Run());
  Combine combine(dispatch);
  expertd_combine_args& args = combine.args();
  EXPECT_OK(rank.Copy(args.out, args.biases[0], args.tokens * RowBytes(combine)));
  args.biases[0] = static_cast<std::byte*>(args.out) + 16;
  EXPECT_TRUE(Fails(combine.Issue(), {"out overlaps biases[0]"}));
  args.biases[0] = args.out;
  EXPECT_OK(combine.Run());
}

void OtherOverlapsAreRefused(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN));
  expertd_dispatch_args args = dispatch.args();
  args.source_counts = args.expert_counts + 1;
  EXPECT_TRUE(Fails(rank.group().Dispatch(args), {"source_counts overlaps expert_counts"}));
  args = dispatch.args();
  args.ids = args.handle;
  EXPECT_TRUE(Fails(rank.group().Dispatch(args), {"handle overlaps ids"}));
  Combine combine(dispatch);
  combine.args().weights = static_cast<float*>(combine.args().out);
  EXPECT_TRUE(Fails(combine.Issue(), {"out overlaps weights"}));
}

TEST_P(Operations, Overlaps) {
  RunCases({.ranks = 3, .slot_bytes = kSlotBytes},
           {CASE(OneRoundGoesInPlace), CASE(SumsOverwriteTheExpertsRows),
            CASE(SeveralRoundsCannotGoInPlace), CASE(ABiasMayBeTheOutput),
            CASE(OtherOverlapsAreRefused)});
}

}  // namespace
}  // namespace expertd::test
