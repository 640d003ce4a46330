// The same calls again and again on new routing: from a CUDA graph where there can be one.
#include "tests/operations/graph.h"
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

/// Five operations, so that replays alternate between the slots even with nothing between them.
void Replay(Rank& rank, int replays) {
  Dispatch decode(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT), {.split = true});
  Combine decode_back(decode, decode.batch(), {});
  Dispatch prefill(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN),
                   {.memory = Memory::kHeap, .spare_rows = 20 * rank.ranks()});
  Combine prefill_back(prefill);
  const std::array<Call*, 4> calls = {&decode, &prefill, &decode_back, &prefill_back};
  const Calls issue = [&] {
    for (Call* call : calls) EXPERTD_RETURN_IF_ERROR(call->Issue());
    return rank.group().Barrier(rank.launch());
  };
  ASSERT_OK_AND_ASSIGN(const Calls replay, Record(rank, 0, issue));

  for (int step = 0; step < replays && !rank.worker().overdue(); ++step) {
    SCOPED_TRACE(absl::StrCat("replay ", step));
    for (Call* call : calls) {
      EXPECT_OK(call->Load(SmallBatch(rank, call->batch().shape.layout, 100 + step)));
    }
    EXPECT_OK(replay());
    ASSERT_OK(rank.Quiet());
    for (Call* call : calls) EXPECT_OK(call->Verify());
    if (step % 3 == 1) {
      EXPECT_OK(Dispatch(rank, SmallBatch(rank, kLayouts[step % 2], step, 7)).Run());
    }
  }
}

TEST_P(Operations, TenReplays) {
  RunGroups(GetParam(), {{.ranks = 2}}, [](Rank& rank) { Replay(rank, 10); });
}

TEST_P(Long, AThousandReplays) {
  RunGroups(GetParam(), {{.ranks = 3}}, [](Rank& rank) { Replay(rank, 1000); });
}

}  // namespace
}  // namespace expertd::test
