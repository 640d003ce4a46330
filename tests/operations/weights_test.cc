// A combine's own ids, and weights that travel whole.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

Batch WithoutSomeExperts(const Rank& rank, int largest_batch) {
  Batch batch = SmallBatch(rank, EXPERTD_LAYOUT_EXPERT, 1, largest_batch);
  batch.left_out = {1, 4, 5, 6, 7};
  return batch;
}

template <class T>
std::vector<T> Fetch(Rank& rank, const T* from, int count) {
  std::vector<T> values(count);
  EXPECT_OK(rank.Copy(values.data(), from, count * sizeof(T)));
  return values;
}

void IdsThatAreLeftOutOrReordered(Rank& rank) {
  for (const int tokens : {kMaxRawTokens, kMaxRawTokens + 1}) {
    Batch batch = WithoutSomeExperts(rank, tokens);
    EXPECT_TRUE(RoundTrip(rank, batch, {.id_type = EXPERTD_IDS_INT64, .bias0 = true}));
    EXPECT_TRUE(RoundTrip(rank, batch, {.split = rank.id() == 0, .weighted = false}));
    batch.sum = EXPERTD_SUM_ROUND_ONCE;
    EXPECT_TRUE(RoundTrip(rank, batch, {.split = true}));
  }
}

void AnIdThatWasNotDispatched(Rank& rank) {
  Batch batch = WithoutSomeExperts(rank, 20);
  std::ranges::copy(std::array{0, 2, 3, 8}, batch.ids[1].begin());
  Dispatch dispatch(rank, batch);
  EXPECT_OK(dispatch.Run());
  Combine combine(dispatch);
  if (rank.id() == 1) {
    const int32_t id = 9;
    EXPECT_OK(rank.Copy(const_cast<void*>(combine.args().ids), &id, sizeof id));
    EXPECT_TRUE(Fails(combine.Complete(), {"token 0 of rank 1", "id 9", "not dispatched"}));
  } else {
    EXPECT_OK(combine.Run());
  }
  EXPECT_OK(Combine(dispatch).Run());
}

void OnlyTheExpertLayoutTakesIds(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN));
  Combine combine(dispatch);
  combine.args().ids = dispatch.args().ids;
  EXPECT_TRUE(Fails(combine.Issue(), {"ids is given"}));
}

/// Each rank gets all of a token's weights and returns them. A sum would count them several times.
void WholeWeightsGoThereAndBack(Rank& rank) {
  const Batch batch = BatchOf({.hidden = 8, .experts = 4 * rank.ranks(), .topk = 4}, UpTo(rank, 20),
                              Routing::kRagged);
  Dispatch dispatch(rank, batch, {.x_weights = true});
  Combine combine(dispatch);
  dispatch.args().whole_weights = combine.args().whole_weights = 1;
  combine.args().x_weights = dispatch.args().out_weights;
  EXPECT_OK(dispatch.Complete());
  EXPECT_OK(combine.Complete());

  std::vector<float> wanted;
  for (const reference::Delivery& row : reference::MakePlan(batch, rank.id()).deliveries) {
    for (int k = 0; k < 4; ++k) wanted.push_back(batch.Weight(row.source, row.token, k));
  }
  EXPECT_EQ(Fetch(rank, dispatch.args().out_weights, std::ssize(wanted)), wanted);
  wanted = reference::MakeInputs(batch, rank.id()).weights;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (batch.ids[rank.id()][i] < 0) wanted[i] = 0;
  }
  EXPECT_EQ(Fetch(rank, combine.args().out_weights, std::ssize(wanted)), wanted);
}

TEST_P(Operations, Weights) {
  RunCases({.ranks = 3}, {CASE(IdsThatAreLeftOutOrReordered), CASE(AnIdThatWasNotDispatched),
                          CASE(OnlyTheExpertLayoutTakesIds), CASE(WholeWeightsGoThereAndBack)});
}

}  // namespace
}  // namespace expertd::test
