// The soak test's checks must fail when something is wrong.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "tests/operations/groups.h"
#include "tests/soak/footprint.h"
#include "tests/soak/pool.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

constexpr uint64_t kSeed = 7;

void FlipBit(Rank& rank, const void* address, int bit) {
  uint8_t byte = 0;
  EXPECT_OK(rank.Copy(&byte, address, 1));
  byte ^= 1 << bit;
  EXPECT_OK(rank.Copy(const_cast<void*>(address), &byte, 1));
}

/// Bits of the kept results: in each piece's first word and last, and in a random one.
void EachFlippedBitIsFoundInItsPlace(Checker& checker) {
  Rank& rank = checker.rank();
  Dice dice(rank.id());
  for (int number = 0; number < 3; ++number) {
    const int lane = number % kLanes;
    Case one(checker, number, kSeed + number, lane);
    ASSERT_OK(one.Prove());
    ASSERT_OK(rank.Quiet(lane));
    ASSERT_OK(checker.TakeFindings());
    for (uint32_t index = 0; index < one.pieces().size(); ++index) {
      const Piece& piece = one.pieces()[index];
      const uint32_t any = piece.handle_end + dice.Bits() % (piece.words - piece.handle_end);
      for (const uint32_t word : {0U, any, piece.words - 1}) {
        const auto* byte =
            reinterpret_cast<const std::byte*>(piece.after + word) + dice.Below(sizeof(Word));
        const int bit = dice.Below(8);
        FlipBit(rank, byte, bit);
        EXPECT_OK(one.Replay());
        EXPECT_OK(rank.Quiet(lane));
        FlipBit(rank, byte, bit);
        ASSERT_OK_AND_ASSIGN(const Findings findings, checker.TakeFindings());
        EXPECT_EQ(findings.differences, 1);
        EXPECT_EQ(findings.number, number);
        EXPECT_EQ(findings.piece, index);
        EXPECT_EQ(findings.word, word);
      }
    }
  }
}

/// A dispatch in which rank 0's first token reaches rank 1 as it is, or null.
const Dispatch* FindUncastToken(const Case& one) {
  for (const auto& call : one.calls()) {
    const auto* dispatch = dynamic_cast<const Dispatch*>(call.get());
    const reference::Batch& batch = call->batch();
    if (dispatch == nullptr || batch.in_row_bytes() != batch.out_row_bytes()) continue;
    const auto rows = reference::MakePlan(batch, 1).deliveries;
    const auto is_it = [](const auto& row) { return row.source == 0 && row.token == 0; };
    if (std::ranges::any_of(rows, is_it)) return dispatch;
  }
  return nullptr;
}

/// Rank 0 sends a token with one wrong bit, once.
void AWrongTokenFailsItsReceiver(Checker& checker) {
  Rank& rank = checker.rank();
  Pool pool(checker, kSeed);
  const Dispatch* dispatch = nullptr;
  while (dispatch == nullptr) {
    pool.Clear();
    ASSERT_OK_AND_ASSIGN(const Case* one, pool.Renew());
    EXPECT_OK(pool.Replay(1));
    dispatch = FindUncastToken(*one);
  }
  if (rank.id() == 0) FlipBit(rank, dispatch->args().x, 0);
  const absl::StatusOr<int> replayed = pool.Replay(2);
  if (rank.id() == 1) {
    EXPECT_TRUE(Fails(replayed, absl::StatusCode::kDataLoss, {"of out in call", "a dispatch"}));
  }
  EXPECT_OK(pool.Replay(1));
}

/// So an operation that wrote nothing could not pass on the results of the run before it.
void OutputsArePoisonedForEachRun(Checker& checker) {
  Rank& rank = checker.rank();
  Case one(checker, 0, kSeed, 0);
  ASSERT_OK(one.Prove());
  Comparison again = {.count = static_cast<int>(one.pieces().size())};
  std::ranges::copy(one.pieces(), again.pieces);
  EXPECT_OK(one.Replay());
  ASSERT_OK_AND_ASSIGN(const Findings replayed, checker.TakeFindings());
  EXPECT_EQ(replayed.differences, 0);
  EXPECT_OK(checker.Compare(again, 0));
  ASSERT_OK_AND_ASSIGN(const Findings skipped, checker.TakeFindings());
  EXPECT_GT(skipped.differences, 0);
  EXPECT_OK(rank.Quiet());
}

void ALeakIsFound(Rank& rank) {
  const bool cuda = rank.mode().cuda();
  ASSERT_OK_AND_ASSIGN(const Footprint early, MeasureFootprint(cuda));
  constexpr uint64_t kBytes = 64 << 20;
  ASSERT_OK_AND_ASSIGN(const Mapping leak, rank.device().Allocate(kBytes));
  ASSERT_OK(rank.device().Fill(leak.get(), kPoison, kBytes, rank.stream()));
  ASSERT_OK(rank.Quiet());
  const Fd fd(open("/dev/null", O_RDONLY | O_CLOEXEC));
  ASSERT_OK_AND_ASSIGN(const Footprint late, MeasureFootprint(cuda));
  const std::string worker = absl::StrCat("the worker with pid ", getpid(), " has ");
  EXPECT_TRUE(Fails(CheckFlat(early, late),
                    {worker, "more descriptors", "KiB more", cuda ? "the GPU has" : ""}));
}

void RunChecks(expertd_backend backend) {
  RunGroups({backend, EXPERTD_PLACEMENT_INLINE, EXPERTD_ENTRY_DOORBELL}, {{.ranks = 2}},
            [](Rank& rank) {
              ASSERT_OK_AND_ASSIGN(Checker checker, Checker::Create(rank, rank.id()));
              EachFlippedBitIsFoundInItsPlace(checker);
              AWrongTokenFailsItsReceiver(checker);
              OutputsArePoisonedForEachRun(checker);
              if (rank.id() == 0) ALeakIsFound(rank);
            });
}

TEST(Checks, cpu) { RunChecks(EXPERTD_BACKEND_CPU); }

TEST(Checks, cuda) { RunChecks(EXPERTD_BACKEND_CUDA); }

}  // namespace
}  // namespace expertd::test
