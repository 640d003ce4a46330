// expertd_tally(), against counts made here.
#include <random>

#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

struct Counts {
  std::vector<int32_t> of_ranks;
  std::vector<int32_t> of_experts;
  std::vector<uint8_t> token_in_rank;
};

/// Ids of which some are out of range, and of those some have a valid low half.
std::vector<int64_t> MakeIds(const expertd_tally_args& args) {
  std::mt19937 random(args.tokens);
  std::vector<int64_t> ids(static_cast<size_t>(args.tokens) * args.topk);
  for (int64_t& id : ids) {
    id = static_cast<int64_t>(random() % (args.experts + 4)) - 2;
    if (args.id_type == EXPERTD_IDS_INT64 && random() % 16 == 0) id += int64_t{1} << 32;
  }
  return ids;
}

Counts CountPlainly(const expertd_tally_args& args, const std::vector<int64_t>& ids, int ranks) {
  std::vector<int> owners;
  for (int rank = 0; rank < ranks; ++rank) {
    owners.insert(owners.end(), args.experts / ranks + (rank < args.experts % ranks ? 1 : 0), rank);
  }
  Counts counts{std::vector<int32_t>(ranks), std::vector<int32_t>(args.experts),
                std::vector<uint8_t>(static_cast<size_t>(args.tokens) * ranks)};
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= args.experts) continue;
    ++counts.of_experts[ids[i]];
    const int owner = owners[ids[i]];
    if (std::exchange(counts.token_in_rank[i / args.topk * ranks + owner], 1) == 0) {
      ++counts.of_ranks[owner];
    }
  }
  return counts;
}

/// Bit n of `outputs` asks for the nth output.
void ExpectTally(Rank& rank, expertd_tally_args args, int outputs = 7) {
  SCOPED_TRACE(absl::StrCat(args.tokens, " x ", args.topk, " of ", args.experts));
  const std::vector<int64_t> ids = MakeIds(args);
  const Counts wanted = CountPlainly(args, ids, rank.ranks());
  const uint64_t id_bytes = args.id_type == EXPERTD_IDS_INT64 ? 8 : 4;
  Block block(rank, 0, true);
  block.Add("ids", args.ids, ids.size() * id_bytes, id_bytes);
  if ((outputs & 1) != 0) block.Add("rank_counts", args.rank_counts, 4 * wanted.of_ranks.size(), 4);
  if ((outputs & 2) != 0) {
    block.Add("expert_counts", args.expert_counts, 4 * wanted.of_experts.size(), 4);
  }
  if ((outputs & 4) != 0) {
    block.Add("token_in_rank", args.token_in_rank, wanted.token_in_rank.size(), 1);
  }
  ASSERT_OK(block.Place(Memory::kOutside));
  block.Reset();
  id_bytes == 8 ? block.Stage(args.ids, ids)
                : block.Stage(args.ids, std::vector<int32_t>(ids.begin(), ids.end()));
  ASSERT_OK(block.Upload());
  args.stream = rank.stream();
  ASSERT_OK(rank.group().Tally(args));
  ASSERT_OK(block.Download());
  const auto holds = [&](const auto* output, const auto& values) {
    return output == nullptr || std::equal(values.begin(), values.end(), block.Found(output));
  };
  EXPECT_TRUE(holds(args.rank_counts, wanted.of_ranks));
  EXPECT_TRUE(holds(args.expert_counts, wanted.of_experts));
  EXPECT_TRUE(holds(args.token_in_rank, wanted.token_in_rank));
}

/// One rank alone calls, since no peer has a part in it.
void TallyOfManyShapes(Rank& rank) {
  if (rank.id() != 1) return;
  for (const expertd_id_type type : {EXPERTD_IDS_INT32, EXPERTD_IDS_INT64}) {
    for (const auto [tokens, topk, experts] : {std::array{0, 8, 256},
                                               {1, 8, 256},
                                               {4096, 8, 256},
                                               {1031, 22, 4096},
                                               {700, 10, 61},
                                               {300, 32, 7},
                                               {9001, 1, 2}}) {
      ExpectTally(rank, {.tokens = tokens, .topk = topk, .experts = experts, .id_type = type});
    }
  }
}

/// `wrong` is the array whose last element is off by one, or 3 for none.
void ExpectCheckedIds(Rank& rank, expertd_tally_args args, int wrong) {
  SCOPED_TRACE(absl::StrCat(args.tokens, " x ", args.topk, ", wrong in ", wrong));
  const std::vector<int64_t> ids = MakeIds(args);
  Counts given = CountPlainly(args, ids, rank.ranks());
  given.of_ranks.back() += wrong == 0 ? 1 : 0;
  given.of_experts.back() += wrong == 1 ? 1 : 0;
  given.token_in_rank.back() ^= wrong == 2 ? 1 : 0;
  Block block(rank, 0, true);
  block.Add("ids", args.ids, 8 * ids.size(), 8);
  block.Add("rank_counts", args.rank_counts, 4 * given.of_ranks.size(), 4);
  block.Add("expert_counts", args.expert_counts, 4 * given.of_experts.size(), 4);
  block.Add("token_in_rank", args.token_in_rank, given.token_in_rank.size(), 1);
  block.Add("checked_ids", args.checked_ids, 8 * ids.size(), 8);
  ASSERT_OK(block.Place(Memory::kOutside));
  block.Reset();
  block.Stage(args.ids, ids);
  block.Stage(args.rank_counts, given.of_ranks);
  block.Stage(args.expert_counts, given.of_experts);
  block.Stage(args.token_in_rank, given.token_in_rank);
  ASSERT_OK(block.Upload());
  args.stream = rank.stream();
  ASSERT_OK(rank.group().Tally(args));
  ASSERT_OK(block.Download());
  const std::span checked(block.Found(static_cast<const int64_t*>(args.checked_ids)), ids.size());
  EXPECT_EQ(std::ranges::equal(checked, ids), wrong == 3);
  EXPECT_EQ(std::ranges::count(checked, EXPERTD_MISCOUNTED_ID) != 0, wrong != 3);
  EXPECT_TRUE(std::ranges::equal(
      std::span(block.Found(args.token_in_rank), given.token_in_rank.size()), given.token_in_rank));
}

void TallyChecksGivenCounts(Rank& rank) {
  for (const auto& [tokens, topk] : {std::pair{1, 1}, {2000, 8}}) {
    for (int wrong = 0; wrong < 4; ++wrong) {
      ExpectCheckedIds(
          rank, {.tokens = tokens, .topk = topk, .experts = 20, .id_type = EXPERTD_IDS_INT64},
          wrong);
    }
  }
}

void TallyOutputsAreOptional(Rank& rank) {
  for (const int outputs : {0, 1, 2, 4}) {
    ExpectTally(rank, {.tokens = 50, .topk = 3, .experts = 20}, outputs);
  }
}

void TallyRefusals(Rank& rank) {
  const auto refuses = [&](const expertd_tally_args& args, const char* words) {
    return Fails(rank.group().Tally(args), absl::StatusCode::kInvalidArgument, {words});
  };
  alignas(8) const std::array<int32_t, 4> ids{};
  EXPECT_TRUE(refuses({.tokens = -1, .topk = 1, .experts = 1}, "`tokens` is -1"));
  EXPECT_TRUE(refuses({.topk = 33, .experts = 1}, "`topk` is 33"));
  EXPECT_TRUE(refuses({.topk = 1, .experts = 4097}, "`experts` is 4097"));
  EXPECT_TRUE(refuses({.tokens = 1, .topk = 1, .experts = 1}, "`ids` is NULL"));
  EXPECT_TRUE(
      refuses({.tokens = 1, .topk = 1, .experts = 1, .id_type = EXPERTD_IDS_INT64, .ids = &ids[1]},
              "aligned to 8"));
}

TEST_P(Operations, Tally) {
  RunCases({.ranks = 3}, {CASE(TallyOfManyShapes), CASE(TallyChecksGivenCounts),
                          CASE(TallyOutputsAreOptional), CASE(TallyRefusals)});
}

}  // namespace
}  // namespace expertd::test
