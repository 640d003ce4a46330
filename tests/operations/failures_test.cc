// Accepted operations that fail, and leave the group usable.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

constexpr int kCulprit = 1;

/// The call fails for the culprit's sake, on whichever rank this is, and yields no result.
void ExpectFailure(Call& call, const char* operation,
                   std::initializer_list<std::string> words = {}) {
  const absl::Status status = call.Complete();
  EXPECT_TRUE(Fails(status, {operation, RankName(kCulprit)}));
  EXPECT_TRUE(Fails(status, words));
  EXPECT_STREQ(expertd_last_error()->operation, operation);
  EXPECT_EQ(expertd_last_error()->rank, kCulprit);
  EXPECT_EQ(expertd_last_error()->lane, call.options().lane);
  EXPECT_OK(call.VerifyFailed());
}

/// Each rank names itself and one that differs from it.
void ExpectMismatch(Rank& rank, const absl::Status& status,
                    std::initializer_list<std::string> words) {
  EXPECT_TRUE(Fails(status, words));
  EXPECT_TRUE(Fails(status, {RankName(rank.id()), RankName(kCulprit)}));
  EXPECT_TRUE(Fails(status, {RankName(expertd_last_error()->rank)}));
  EXPECT_NE(expertd_last_error()->rank, rank.id());
}

void ExpectUsable(Rank& rank, expertd_layout layout) {
  EXPECT_TRUE(RoundTrip(rank, SmallBatch(rank, layout, 9), {.memory = Memory::kHeap}));
}

void AnIdOutOfRange(Rank& rank, expertd_layout layout) {
  Batch batch = SmallBatch(rank, layout);
  for (const int id : {-2, batch.shape.experts}) {
    batch.ids[kCulprit][13 * 4 + 2] = id;
    Dispatch dispatch(rank, batch, {.memory = kMemories[id < 0 ? 0 : 1], .split = id < 0});
    ExpectFailure(dispatch, "dispatch", {"token 13", absl::StrCat(id)});
  }
  ExpectUsable(rank, layout);
}

/// Its low half is a valid id.
void AnIdBeyond32Bits(Rank& rank, expertd_layout layout) {
  const int64_t id = (int64_t{1} << 32) + 3;
  const Batch batch = SmallBatch(rank, layout);
  std::vector<int64_t> ids(batch.ids[rank.id()].begin(), batch.ids[rank.id()].end());
  if (rank.id() == kCulprit) ids[0] = id;
  ASSERT_OK_AND_ASSIGN(const Mapping buffer, rank.Take(Memory::kOutside, ids.size() * sizeof id));
  EXPECT_OK(rank.Copy(buffer.get(), ids.data(), ids.size() * sizeof id));
  Dispatch dispatch(rank, batch, {.lane = 1, .id_type = EXPERTD_IDS_INT64});
  dispatch.args().ids = buffer.get();
  ExpectFailure(dispatch, "dispatch", {"token 0", absl::StrCat(id)});
}

void AFailedDispatchPoisonsItsHandle(Rank& rank, expertd_layout layout) {
  const Batch good = SmallBatch(rank, layout);
  Batch bad = good;
  bad.ids[kCulprit][0] = -7;
  Dispatch dispatch(rank, good, {.spare_rows = 9});
  EXPECT_OK(dispatch.Run());
  Dispatch poisoned(rank, good, {.spare_rows = 9});
  EXPECT_OK(poisoned.Run());
  EXPECT_OK(poisoned.Load(bad));
  ExpectFailure(poisoned, "dispatch");

  const Dispatch& used = rank.id() == kCulprit ? poisoned : dispatch;
  for (const Memory memory : {Memory::kOutside, Memory::kHeap}) {
    Combine combine(used, good, {.memory = memory});
    EXPECT_TRUE(Fails(combine.Complete(), {"combine", "handle", RankName(kCulprit)}));
    EXPECT_OK(combine.VerifyFailed());
  }
  Dispatch again(rank, good, {}, &used);
  EXPECT_TRUE(Fails(again.Complete(), {"dispatch", "handle", RankName(kCulprit)}));
  EXPECT_OK(again.VerifyFailed());
  EXPECT_OK(Combine(dispatch).Run());
}

void AGarbageHandle(Rank& rank, expertd_layout layout) {
  Dispatch dispatch(rank, SmallBatch(rank, layout));
  EXPECT_OK(dispatch.Run());
  for (const uint8_t garbage : {0x00, 0x7f}) {
    if (rank.id() == kCulprit) {
      EXPECT_OK(rank.device().Fill(dispatch.args().handle, garbage, dispatch.handle_bytes(),
                                   rank.stream()));
    }
    Combine combine(dispatch, dispatch.batch(), {.memory = kMemories[garbage % 2]});
    ExpectFailure(combine, "combine", {"handle"});
  }
  ExpectUsable(rank, layout);
}

void AHandleOfAnotherDispatch(Rank& rank, expertd_layout layout) {
  const Options roomy = {.spare_rows = 60};
  Dispatch first(rank, SmallBatch(rank, layout, 1), roomy);
  Dispatch second(rank, SmallBatch(rank, layout, 2), roomy);
  Dispatch smaller(rank, SmallBatch(rank, layout, 3, 8), {.spare_rows = 120});
  for (Dispatch* dispatch : {&first, &second, &smaller}) EXPECT_OK(dispatch->Run());

  Combine same_shape(rank.id() == kCulprit ? second : first);
  ExpectMismatch(rank, same_shape.Complete(), {"combine", "dispatch"});
  EXPECT_OK(same_shape.VerifyFailed());

  Combine other_shape(first);
  if (rank.id() == kCulprit) other_shape.args().handle = smaller.args().handle;
  ExpectFailure(other_shape, "combine", {"handle"});
  EXPECT_OK(Combine(first).Run());
}

void RanksDisagreeOnTheShape(Rank& rank, expertd_layout layout) {
  struct Difference {
    int32_t expertd_shape::*field;
    const char* name;
    int odd;
  };
  const expertd_shape usual = {layout, EXPERTD_FORMAT_BF16, 136, 45, 14, 57};
  for (const auto& [field, name, odd] :
       {Difference{&expertd_shape::hidden, "hidden", 272},
        Difference{&expertd_shape::experts, "experts", 93},
        Difference{&expertd_shape::topk, "topk", 17},
        Difference{&expertd_shape::max_tokens, "max_tokens", 68}}) {
    expertd_shape shape = usual;
    if (rank.id() == kCulprit) shape.*field = odd;
    Dispatch dispatch(rank, BatchOf(shape, UpTo(rank, 9)), {.memory = kMemories[odd % 2]});
    ExpectMismatch(rank, dispatch.Complete(),
                   {name, absl::StrCat(usual.*field), absl::StrCat(odd)});
    EXPECT_OK(dispatch.VerifyFailed());
  }
  ExpectUsable(rank, layout);
}

void RanksDisagreeOnLayoutOrFormat(Rank& rank) {
  const bool odd = rank.id() == kCulprit;
  Dispatch layout(rank, SmallBatch(rank, kLayouts[odd ? 1 : 0]), {.memory = Memory::kHeap});
  ExpectMismatch(rank, layout.Complete(), {"layout"});
  EXPECT_OK(layout.VerifyFailed());
  Batch batch = SmallBatch(rank, EXPERTD_LAYOUT_TOKEN);
  batch.shape.format = odd ? EXPERTD_FORMAT_CAST_FP8 : EXPERTD_FORMAT_CAST_FP8_POW2;
  Dispatch format(rank, batch);
  ExpectMismatch(rank, format.Complete(), {"format"});
  EXPECT_OK(format.VerifyFailed());
}

void RanksDisagreeOnTheOperation(Rank& rank, expertd_layout layout) {
  const bool odd = rank.id() == kCulprit;
  Dispatch dispatch(rank, SmallBatch(rank, layout), {.memory = Memory::kHeap});
  EXPECT_OK(dispatch.Run());
  Combine combine(dispatch);
  Dispatch next(rank, dispatch.batch(), dispatch.options());
  Call& call = odd ? static_cast<Call&>(next) : combine;
  ExpectMismatch(rank, call.Complete(), {"dispatch", "combine"});
  EXPECT_OK(call.VerifyFailed());

  EXPECT_OK(odd ? rank.group().Barrier(rank.launch()) : next.Issue());
  ExpectMismatch(rank, rank.Quiet(), {"dispatch", "barrier"});
  ExpectUsable(rank, layout);
}

void OneRankAloneCarriesWeightsBack(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN),
                    {.x_weights = rank.id() == kCulprit});
  EXPECT_OK(dispatch.Run());
  Combine combine(dispatch);
  ExpectMismatch(rank, combine.Complete(), {"x_weights"});
  EXPECT_OK(combine.VerifyFailed());
}

void RanksDisagreeOnTheTag(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT));
  const int tag = dispatch.args().tag = rank.id() == kCulprit ? 77 : 66;
  ExpectMismatch(rank, dispatch.Complete(), {"tag", "66", "77"});
  const expertd_error error = *expertd_last_error();
  EXPECT_STREQ(error.field, "tag");
  EXPECT_EQ(std::pair(error.ranks[0], error.ranks[1]), std::pair(rank.id(), error.rank));
  EXPECT_EQ(error.values[0], tag);
  EXPECT_EQ(error.values[1], 66 + 77 - tag);
}

void OneRankAloneSendsNoWeights(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN), {.bare = rank.id() == kCulprit});
  ExpectMismatch(rank, dispatch.Complete(), {"weights is", "not given"});
  EXPECT_OK(dispatch.VerifyFailed());
}

/// The others queue their dispatch behind the count, and the culprit makes no count.
void OneRankAloneDoesNotCount(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN));
  if (rank.id() != kCulprit) {
    EXPECT_OK(rank.group().Count(dispatch.args()));
    dispatch.args().after_count = 1;
  }
  ExpectMismatch(rank, dispatch.Complete(), {"count", "dispatch"});
  EXPECT_OK(dispatch.VerifyFailed());

  Dispatch next(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN, 2));
  EXPECT_OK(next.Count());
  next.args().after_count = 1;
  EXPECT_OK(next.Run());
}

void EachLaneKeepsItsOwnFailure(Rank& rank) {
  for (const int lane : {0, 1}) {
    Batch batch = SmallBatch(rank, EXPERTD_LAYOUT_EXPERT);
    batch.ids[kCulprit][0] = -70 - lane;
    Dispatch dispatch(rank, batch, {.lane = lane});
    EXPECT_OK(dispatch.Issue());
    EXPECT_OK(dispatch.VerifyFailed());
  }
  EXPECT_TRUE(Fails(rank.group().CheckLane(1), {"lane 1", "-71"}));
  EXPECT_OK(rank.group().QuietLane(1, rank.stream(1)));
  EXPECT_TRUE(Fails(rank.group().QuietLane(0, rank.stream(0)), {"lane 0", "-70"}));
  EXPECT_TRUE(Fails(rank.group().CheckLane(2), {"`lane` is 2"}));
}

void OneRowMoreThanTheCapacity(Rank& rank) {
  for (const Memory memory : {Memory::kOutside, Memory::kHeap}) {
    Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN),
                      {.memory = memory, .spare_rows = rank.id() == kCulprit ? -1 : 0});
    if (rank.id() == kCulprit) {
      const int capacity = dispatch.args().capacity;
      ExpectFailure(dispatch, "dispatch", {absl::StrCat(capacity), absl::StrCat(capacity + 1)});
    } else {
      EXPECT_OK(dispatch.Run());
    }
    Combine combine(dispatch);
    ExpectFailure(combine, "combine");
  }
  ExpectUsable(rank, EXPERTD_LAYOUT_TOKEN);
}

void OnlyTheFirstFailureIsReported(Rank& rank) {
  int64_t last_sequence = -1;
  for (int time = 0; time < 2; ++time) {
    Batch batch = SmallBatch(rank, EXPERTD_LAYOUT_TOKEN);
    batch.ids[kCulprit][0] = -55;
    Dispatch dispatch(rank, batch);
    Combine combine(dispatch, SmallBatch(rank, EXPERTD_LAYOUT_TOKEN), {});
    EXPECT_OK(dispatch.Issue());
    EXPECT_OK(combine.Issue());
    EXPECT_OK(combine.VerifyFailed());
    EXPECT_TRUE(Fails(rank.group().Check(), {"dispatch", "-55"}));
    const int64_t sequence = expertd_last_error()->sequence;
    EXPECT_TRUE(time == 0 || sequence == last_sequence + 2) << last_sequence << ", " << sequence;
    last_sequence = sequence;
    EXPECT_OK(rank.group().Check());
  }
}

TEST_P(Operations, Failures) {
  RunCases({.ranks = 3},
           {CASE(AnIdOutOfRange), CASE(AnIdBeyond32Bits), CASE(AFailedDispatchPoisonsItsHandle),
            CASE(AGarbageHandle), CASE(AHandleOfAnotherDispatch), CASE(RanksDisagreeOnTheShape),
            CASE(RanksDisagreeOnLayoutOrFormat), CASE(RanksDisagreeOnTheOperation),
            CASE(OneRankAloneCarriesWeightsBack), CASE(OneRowMoreThanTheCapacity),
            CASE(OnlyTheFirstFailureIsReported), CASE(RanksDisagreeOnTheTag),
            CASE(OneRankAloneSendsNoWeights), CASE(OneRankAloneDoesNotCount),
            CASE(EachLaneKeepsItsOwnFailure)});
}

}  // namespace
}  // namespace expertd::test
