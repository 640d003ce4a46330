#include "tests/protocol/trip.h"

#include <gtest/gtest.h>

#include "kernels/host/commands.h"

namespace expertd::test {

Trip::Trip(LocalRank& rank, const reference::Batch& batch, const TripOptions& options)
    : rank_(rank), batch_(batch), options_(options), plan_(MakePlan(batch, rank.rank())) {
  static_assert(sizeof(Shape) == sizeof(expertd_shape));
  dispatch.shape = std::bit_cast<Shape>(batch.shape);
  dispatch.tokens = batch.tokens(rank.rank());
  if (!batch.by_expert()) dispatch.capacity = std::max(plan_.capacity + 2, options.least_capacity);
  combine = dispatch;
  PrepareDispatch();
  PrepareCombine();
}

void Trip::AllocateOutput(Command& command, Buffer buffer) {
  const uint64_t bytes = BytesOfBuffer(rank_.view(), command, buffer);
  if (bytes == 0) return;
  command.buffers[buffer] = reinterpret_cast<uint64_t>(rank_.Allocate(bytes, options_.in_window));
}

template <class T>
void Trip::Upload(Command& command, Buffer buffer, const std::vector<T>& values) {
  AllocateOutput(command, buffer);
  if (command.buffers[buffer] != 0) std::ranges::copy(values, command.buffer<T>(buffer));
}

void Trip::PrepareDispatch() {
  const reference::Inputs inputs = MakeInputs(batch_, rank_.rank());
  dispatch.op = Op::kDispatch;
  dispatch.scale_layout = options_.scale_layout;
  dispatch.alignment = batch_.alignment;
  if (batch_.expanded()) dispatch.padding = options_.padding;
  Upload(dispatch, kX, inputs.x);
  Upload(dispatch, kXScales, inputs.x_scales);
  Upload(dispatch, kIds, batch_.ids[rank_.rank()]);
  Upload(dispatch, kWeights, inputs.weights);
  for (int buffer = kHandle; buffer < kBuffers; ++buffer) {
    AllocateOutput(dispatch, static_cast<Buffer>(buffer));
  }
}

void Trip::PrepareCombine() {
  const int rank = rank_.rank();
  combine.op = Op::kCombine;
  combine.sum = static_cast<SumOrder>(batch_.sum);
  combine.buffers[kHandle] = dispatch.buffers[kHandle];
  AllocateOutput(combine, kX);
  AllocateOutput(combine, kOut);
  AllocateOutput(combine, kMissing);
  const std::vector<reference::Bf16> rows = MakeExpertOutputs(batch_, rank);
  const int64_t hidden = batch_.shape.hidden;
  for (const reference::RowRun& run : plan_.runs) {
    std::copy_n(rows.begin() + run.delivery * hidden, run.count * hidden,
                combine.buffer<reference::Bf16>(kX) + run.row * hidden);
  }
  if (!batch_.left_out.empty()) {
    const reference::GivenIds given = MakeGivenIds(batch_, rank);
    Upload(combine, kIds, given.ids);
    if (options_.weighted) Upload(combine, kWeights, given.weights);
  } else if (options_.weighted) {
    Upload(combine, kWeights, MakeInputs(batch_, rank).weights);
  }
  if (!options_.extras) return;
  Upload(combine, kBias0, MakeBias(batch_, rank, 0));
  Upload(combine, kBias1, MakeBias(batch_, rank, 1));
  if (batch_.by_expert()) return;
  Upload(combine, kXWeights, MakeXWeights(batch_, rank));
  AllocateOutput(combine, kOutWeights);
}

absl::Status Trip::CheckDispatch(Unused unused) const {
  return reference::CheckDispatch(
      batch_, rank_.rank(),
      {.capacity = dispatch.capacity,
       .out = dispatch.buffer(kOut),
       .out_scales = dispatch.buffer(kOutScales),
       .scale_layout = static_cast<expertd_scale_layout>(dispatch.scale_layout),
       .out_ids = dispatch.buffer(kOutIds),
       .out_weights = dispatch.buffer<float>(kOutWeights),
       .out_tokens = dispatch.buffer<int32_t>(kOutTokens),
       .expert_counts = dispatch.buffer<int32_t>(kExpertCounts),
       .source_counts = dispatch.buffer<int32_t>(kSourceCounts),
       .poison = unused == Unused::kUntouched ? std::optional(LocalRank::kPoison) : std::nullopt,
       .expert_ends = dispatch.buffer<int32_t>(kExpertEnds),
       .padding = static_cast<expertd_padding>(dispatch.padding)});
}

absl::Status Trip::CheckCombine() const {
  return reference::CheckCombine(batch_, rank_.rank(),
                                 {combine.buffer(kOut),
                                  combine.buffer<float>(kOutWeights),
                                  options_.weighted,
                                  {options_.extras, options_.extras}});
}

void Trip::RunAndCheck(bool split) {
  const auto run = [&](const Command& command) {
    if (split) rank_.Run(InPhase(command, Phase::kSend));
    rank_.Run(InPhase(command, split ? Phase::kReceive : Phase::kBoth));
    EXPECT_EQ(rank_.TakeError(), "");
  };
  run(dispatch);
  EXPECT_EQ(CheckDispatch(), absl::OkStatus()) << "dispatch on rank " << rank_.rank();
  run(combine);
  EXPECT_EQ(CheckCombine(), absl::OkStatus()) << "combine on rank " << rank_.rank();
}

}  // namespace expertd::test
