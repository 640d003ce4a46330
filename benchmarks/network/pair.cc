#include "benchmarks/network/pair.h"

#include "kernels/host/commands.h"
#include "reference/combine.h"

namespace expertd::bench {

Pair::Pair(const Rig& rig, const reference::Batch& batch, int rank)
    : rig_(rig), batch_(batch), rank_(rank), plan_(MakePlan(batch, rank)) {
  combine_ = {
      .op = Op::kCombine, .shape = std::bit_cast<Shape>(batch.shape), .tokens = batch.tokens(rank)};
  dispatch_ = combine_;
  dispatch_.op = Op::kDispatch;
  dispatch_.scale_layout = ScaleLayout::kByColumn;
}

absl::StatusOr<Pair> Pair::Create(const Rig& rig, const reference::Batch& batch, int rank) {
  Pair pair(rig, batch, rank);
  const reference::Inputs inputs = MakeInputs(batch, rank);
  EXPERTD_RETURN_IF_ERROR(pair.Provide(pair.dispatch_, kX, inputs.x.data()));
  EXPERTD_RETURN_IF_ERROR(pair.Provide(pair.dispatch_, kIds, batch.ids[rank].data()));
  for (const Buffer output : {kHandle, kOut, kOutScales, kExpertCounts}) {
    EXPERTD_RETURN_IF_ERROR(pair.Provide(pair.dispatch_, output));
  }
  for (const Buffer shared : {kHandle, kIds})
    pair.combine_.buffers[shared] = pair.dispatch_.buffers[shared];
  EXPERTD_RETURN_IF_ERROR(pair.Provide(pair.combine_, kWeights, inputs.weights.data()));
  EXPERTD_RETURN_IF_ERROR(pair.Provide(pair.combine_, kX));
  EXPERTD_RETURN_IF_ERROR(pair.Provide(pair.combine_, kOut));
  const std::vector<reference::Bf16> rows = MakeExpertOutputs(batch, rank);
  const int64_t hidden = batch.shape.hidden;
  for (const reference::RowRun& run : pair.plan_.runs) {
    EXPERTD_RETURN_IF_ERROR(pair.Copy(pair.combine_.buffer<reference::Bf16>(kX) + run.row * hidden,
                                      rows.data() + run.delivery * hidden, 2 * run.count * hidden));
  }
  return pair;
}

uint64_t Pair::BytesOf(const Command& command, Buffer buffer) const {
  return BytesOfBuffer(rig_.view(rank_), command, buffer);
}

absl::Status Pair::Provide(Command& command, Buffer buffer, const void* contents) {
  const uint64_t bytes = BytesOf(command, buffer);
  EXPERTD_ASSIGN_OR_RETURN(memory_.emplace_back(), rig_.backend().Allocate(bytes));
  command.buffers[buffer] = reinterpret_cast<uint64_t>(memory_.back().get());
  return contents == nullptr ? absl::OkStatus() : Copy(memory_.back().get(), contents, bytes);
}

absl::Status Pair::Copy(void* to, const void* from, uint64_t bytes) const {
  EXPERTD_RETURN_IF_ERROR(rig_.backend().Copy(to, from, bytes, rig_.stream(rank_)));
  return rig_.Finish(rank_);
}

absl::StatusOr<std::vector<std::byte>> Pair::Download(const Command& command, Buffer buffer) const {
  std::vector<std::byte> copy(BytesOf(command, buffer));
  EXPERTD_RETURN_IF_ERROR(Copy(copy.data(), command.buffer(buffer), copy.size()));
  return copy;
}

absl::Status Pair::Run(bool hooks) const {
  for (Command command : {dispatch_, combine_}) {
    command.phase = hooks ? Phase::kSend : Phase::kBoth;
    EXPERTD_RETURN_IF_ERROR(rig_.Run(rank_, command));
    command.phase = Phase::kReceive;
    if (hooks) EXPERTD_RETURN_IF_ERROR(rig_.Run(rank_, command));
  }
  return absl::OkStatus();
}

absl::Status Pair::Poison() const {
  for (const Command& command : {dispatch_, combine_}) {
    EXPERTD_RETURN_IF_ERROR(rig_.backend().Fill(command.buffer(kOut), 0xcd, BytesOf(command, kOut),
                                                rig_.stream(rank_)));
  }
  return rig_.Finish(rank_);
}

absl::Status Pair::Check() const {
  const int64_t row_bytes = batch_.out_row_bytes();
  std::vector<std::byte> rows(plan_.deliveries.size() * row_bytes);
  for (const reference::RowRun& run : plan_.runs) {
    EXPERTD_RETURN_IF_ERROR(Copy(rows.data() + run.delivery * row_bytes,
                                 dispatch_.buffer(kOut) + run.row * row_bytes,
                                 run.count * row_bytes));
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto scales, Download(dispatch_, kOutScales));
  EXPERTD_ASSIGN_OR_RETURN(const auto sums, Download(combine_, kOut));
  EXPERTD_RETURN_IF_ERROR(CheckDispatch(batch_, rank_,
                                        {.out = rows.data(),
                                         .packed = true,
                                         .out_scales = scales.data(),
                                         .scale_layout = EXPERTD_SCALES_BY_COLUMN}));
  return CheckCombine(batch_, rank_, {.out = sums.data(), .weighted = true});
}

}  // namespace expertd::bench
