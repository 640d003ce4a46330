#include "tests/operations/suite.h"

#include <algorithm>

#include "tests/operations/cluster_options.h"
#include "tests/support/mps.h"

namespace expertd::test {
namespace {

std::vector<Mode> AllModes() {
  std::vector<Mode> modes;
  for (const auto backend : {EXPERTD_BACKEND_CPU, EXPERTD_BACKEND_CUDA}) {
    for (const auto placement : {EXPERTD_PLACEMENT_INLINE, EXPERTD_PLACEMENT_DAEMON}) {
      for (const auto entry : {EXPERTD_ENTRY_DOORBELL, EXPERTD_ENTRY_GRPC}) {
        modes.push_back({backend, placement, entry});
        if (placement == EXPERTD_PLACEMENT_DAEMON)
          modes.push_back({backend, placement, entry, true});
      }
    }
  }
  return modes;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Operations, testing::ValuesIn(AllModes()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, ManyRanks, testing::ValuesIn(AllModes()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(
    , Nodes,
    testing::Values(Mode{EXPERTD_BACKEND_CPU, EXPERTD_PLACEMENT_INLINE, EXPERTD_ENTRY_DOORBELL},
                    Mode{EXPERTD_BACKEND_CPU, EXPERTD_PLACEMENT_DAEMON, EXPERTD_ENTRY_DOORBELL,
                         true},
                    Mode{EXPERTD_BACKEND_CUDA, EXPERTD_PLACEMENT_INLINE, EXPERTD_ENTRY_DOORBELL},
                    Mode{EXPERTD_BACKEND_CUDA, EXPERTD_PLACEMENT_DAEMON, EXPERTD_ENTRY_DOORBELL}),
    testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Long, testing::ValuesIn(AllModes()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Faults, testing::ValuesIn(AllModes()),
                         testing::PrintToStringParamName());

void Suite::RunCases(const GroupOptions& group, const std::vector<Case>& cases) {
  RunGroups(GetParam(), {group}, [&](Rank& rank) {
    for (const Case& one : cases) {
      SCOPED_TRACE(one.name);
      if (one.once != nullptr) {
        one.once(rank);
        continue;
      }
      for (const expertd_layout layout : kLayouts) {
        SCOPED_TRACE(layout == EXPERTD_LAYOUT_TOKEN ? "token layout" : "expert layout");
        one.in_layout(rank, layout);
      }
    }
  });
}

void SuiteWithoutMps::SetUp() {
  // With the words for a missing GPU, CTest would call the whole run skipped, failures and all.
  if (GetParam().cuda() && UsesMps()) GTEST_SKIP() << "run this without MPS";
}

Batch BatchOf(expertd_shape shape, const std::vector<int>& tokens, Routing routing, uint64_t seed) {
  if (shape.max_tokens == 0) shape.max_tokens = std::max(1, std::ranges::max(tokens));
  std::vector<int> counts = tokens;
  while (tokens.size() > 1 && std::ssize(counts) < TestNodes())
    counts.push_back(counts[counts.size() - tokens.size()]);
  return reference::MakeBatch(shape, counts, routing, seed);
}

std::vector<int> UpTo(const Rank& rank, int most) {
  std::vector<int> tokens(rank.ranks());
  for (int id = 0; id < rank.ranks(); ++id) tokens[id] = most - most * (id % 4) / 4;
  return tokens;
}

Batch SmallBatch(const Rank& rank, expertd_layout layout, uint64_t seed, int largest_batch) {
  return BatchOf({.layout = layout, .hidden = 136, .experts = 4 * rank.ranks(), .topk = 4},
                 UpTo(rank, largest_batch), Routing::kUniform, seed);
}

testing::AssertionResult RoundTrip(Rank& rank, const Batch& batch, const Options& options) {
  Dispatch dispatch(rank, batch, options);
  Combine combine(dispatch);
  absl::Status status = dispatch.Issue();
  status.Update(combine.Issue());
  status.Update(rank.Quiet(options.lane));
  status.Update(dispatch.Verify());
  status.Update(combine.Verify());
  if (status.ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << status << "\n  " << dispatch.Describe();
}

std::string RankName(int rank) { return absl::StrCat("rank ", rank); }

}  // namespace expertd::test
