// Calls that are refused. One rank makes them, and its peer never learns of them.
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

template <class T>
void Shift(T*& pointer, int bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  pointer = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes);
}

/// On rank 0: makes the call with `change` to its arguments, and expects an error with `words`.
template <class AnyCall, class Change>
void ExpectRefusal(AnyCall& call, std::initializer_list<std::string> words, Change change) {
  if (call.rank().id() != 0) return;
  const auto good = call.args();
  change(call.args());
  EXPECT_TRUE(Fails(call.Issue(), words)) << *words.begin();
  EXPECT_EQ(expertd_last_error()->sequence, -1);
  call.args() = good;
}

void OneTokenMoreThanTheMaximum(Rank& rank, expertd_layout layout) {
  Dispatch dispatch(rank, SmallBatch(rank, layout, 1, 129));
  Combine combine(dispatch);
  ExpectRefusal(dispatch, {"129", "128"}, [](auto& args) { args.shape.max_tokens = 128; });
  ExpectRefusal(combine, {"130", "129"}, [](auto& args) { args.tokens = 130; });
  EXPECT_OK(dispatch.Run());
  EXPECT_OK(combine.Run());
}

void FieldsPastTheLimits(Rank& rank, expertd_layout layout) {
  Dispatch call(rank, SmallBatch(rank, layout));
  for (const int hidden : {0, -8, 12, 32776}) {
    ExpectRefusal(call, {"hidden", absl::StrCat(hidden)},
                  [&](auto& a) { a.shape.hidden = hidden; });
  }
  ExpectRefusal(call, {"experts", "4097"}, [](auto& args) { args.shape.experts = 4097; });
  ExpectRefusal(call, {"experts"}, [](auto& args) { args.shape.experts = 0; });
  ExpectRefusal(call, {"topk", "33"}, [](auto& args) { args.shape.topk = 33; });
  ExpectRefusal(call, {"topk"}, [](auto& args) { args.shape.topk = 0; });
  ExpectRefusal(call, {"tokens", "-1"}, [](auto& args) { args.tokens = -1; });
  ExpectRefusal(call, {"capacity", "-1"}, [](auto& args) { args.capacity = -1; });
  ExpectRefusal(call, {"max_tokens"}, [](auto& args) { args.shape.max_tokens = kMaxTokens + 1; });
  ExpectRefusal(call, {"lane", "2"}, [](auto& args) { args.launch.lane = 2; });
  ExpectRefusal(call, {"scale_layout"},
                [](auto& args) { args.scale_layout = EXPERTD_SCALES_UE8M0; });
  EXPECT_OK(call.Run());
}

void NoMaximumWhereOneIsNeeded(Rank& rank) {
  Dispatch call(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT));
  ExpectRefusal(call, {"max_tokens"}, [](auto& args) { args.shape.max_tokens = 0; });
  EXPECT_OK(call.Run());
}

void MisalignedAndMissingBuffers(Rank& rank, expertd_layout layout) {
  Dispatch call(rank, SmallBatch(rank, layout), {.id_type = EXPERTD_IDS_INT64, .bias1 = true});
  ExpectRefusal(call, {" x is", "16"}, [](auto& args) { Shift(args.x, 2); });
  ExpectRefusal(call, {" out is", "16"}, [](auto& args) { Shift(args.out, 8); });
  ExpectRefusal(call, {" handle is", "16"}, [](auto& args) { Shift(args.handle, 4); });
  ExpectRefusal(call, {" ids is", "8"}, [](auto& args) { Shift(args.ids, 4); });
  ExpectRefusal(call, {" expert_counts is"}, [](auto& args) { Shift(args.expert_counts, 1); });
  for (const int stride : {2 * 136 + 8, 2 * 136 - 16, -2 * 136}) {
    ExpectRefusal(call, {"x_stride"}, [&](auto& args) { args.x_stride = stride; });
  }
  ExpectRefusal(call, {" x is"}, [](auto& args) { args.x = nullptr; });
  ExpectRefusal(call, {" ids is"}, [](auto& args) { args.ids = nullptr; });
  ExpectRefusal(call, {" handle is"}, [](auto& args) { args.handle = nullptr; });
  ExpectRefusal(call, {" out_scales is"},
                [](auto& a) { a.shape.format = EXPERTD_FORMAT_CAST_FP8; });
  ExpectRefusal(call, {" x_scales is"}, [](auto& args) { args.x_scales = args.x; });
  EXPECT_OK(call.Run());

  Combine back(call);
  ExpectRefusal(back, {" biases[1] is", "16"}, [](auto& args) { Shift(args.biases[1], 2); });
  ExpectRefusal(back, {" weights is"}, [](auto& args) { Shift(args.weights, 2); });
  ExpectRefusal(back, {" out is"}, [](auto& args) { args.out = nullptr; });
  ExpectRefusal(back, {"weights is"}, [](auto& args) { args.x_weights = args.weights; });
  EXPECT_OK(back.Run());
}

void ABufferThatLeavesItsRegion(Rank& rank) {
  ASSERT_OK_AND_ASSIGN(const auto shared, rank.MapNewShared(kWindowAlignment));
  std::byte* memory = shared.first.get();
  const Batch batch = SmallBatch(rank, EXPERTD_LAYOUT_TOKEN);
  const std::vector<uint8_t> rows = reference::MakeInputs(batch, rank.id()).x;
  std::byte* last_rows = memory + kWindowAlignment - rows.size();
  EXPECT_OK(rank.Copy(last_rows, rows.data(), rows.size()));
  Dispatch call(rank, batch);
  call.args().x = last_rows;
  EXPECT_OK(call.Run());
  EXPECT_OK(rank.group().Register(memory, kWindowAlignment, shared.second.get()));
  if (rank.mode().in_engine()) ExpectRefusal(call, {"`x`"}, [](auto& args) { Shift(args.x, 16); });
  EXPECT_OK(call.Run());
  EXPECT_OK(rank.group().Unregister(memory));
  EXPECT_OK(call.Run());
}

/// Only the device knows how far a lane has come, so these errors may come from Quiet().
void HalvesOutOfOrder(Rank& rank, expertd_layout layout) {
  const auto outcome = [&](absl::Status status) {
    status.Update(rank.Quiet());
    return status;
  };
  constexpr auto kCode = absl::StatusCode::kFailedPrecondition;
  for (const expertd_phase first_half : {EXPERTD_PHASE_SEND, EXPERTD_PHASE_START}) {
    Dispatch call(rank, SmallBatch(rank, layout));
    if (rank.id() == 0) {
      EXPECT_TRUE(Fails(outcome(call.Issue(EXPERTD_PHASE_RECEIVE)), kCode, {"send"}));
    }
    EXPECT_OK(call.Issue(first_half));
    if (rank.id() == 0) {
      EXPECT_TRUE(Fails(outcome(call.Issue(first_half)), kCode, {"receive"}));
      EXPECT_TRUE(Fails(outcome(rank.group().Barrier(rank.launch())), kCode, {"receive"}));
    }
    EXPECT_OK(outcome(call.Issue(EXPERTD_PHASE_RECEIVE)));
    EXPECT_OK(call.Verify());
  }
}

TEST_P(Operations, Refusals) {
  RunCases({.ranks = 2}, {CASE(OneTokenMoreThanTheMaximum), CASE(FieldsPastTheLimits),
                          CASE(NoMaximumWhereOneIsNeeded), CASE(MisalignedAndMissingBuffers),
                          CASE(ABufferThatLeavesItsRegion), CASE(HalvesOutOfOrder)});
}

TEST_P(Operations, JoinsPastTheLimits) {
  RunUnjoined(GetParam(), [](const expertd_join_options& good) {
    const auto join = [&](auto change) {
      expertd_join_options options = good;
      change(options);
      return Group::Join(options).status();
    };
    EXPECT_TRUE(Fails(join([](auto& o) { o.ranks = kMaxRanks + 1; }), {"ranks", "1025"}));
    EXPECT_TRUE(Fails(join([](auto& o) { o.rank = 1; }), {"rank"}));
    EXPECT_TRUE(Fails(join([](auto& o) { o.sms = kMaxSms + 1; }), {"sms", "257"}));
    EXPECT_TRUE(Fails(join([](auto& o) { o.slot_bytes = kMaxSlotBytes + 1; }), {"slot_bytes"}));
    EXPECT_TRUE(Fails(join([](auto& o) { o.heap_bytes = kMaxHeapBytes + 1; }), {"heap_bytes"}));
    EXPECT_TRUE(Fails(join([](auto& o) { o.first_sequence = 1ULL << 47; }), {"first_sequence"}));
  });
}

}  // namespace
}  // namespace expertd::test
