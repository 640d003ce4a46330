#include "tests/operations/combine.h"

#include <algorithm>

#include "reference/combine.h"

namespace expertd::test {

Combine::Combine(const Dispatch& dispatch, reference::Batch batch, const Options& options)
    : Call(dispatch.rank(), std::move(batch), options),
      args_{.shape = batch_.shape,
            .launch = Launch(),
            .tokens = dispatch.args().tokens,
            .capacity = dispatch.args().capacity,
            .handle = dispatch.args().handle,
            .sum = batch_.sum} {
  const int64_t rows = reference::OutputRows(batch_, rank_.id(), args_.capacity);
  const int64_t row_bytes = int64_t{2} * args_.shape.hidden;
  const int64_t weight_bytes = int64_t{4} * args_.shape.topk;
  AddExpertRows("x", args_.x, rows, row_bytes);
  block_.Add("out", args_.out, args_.tokens * row_bytes, 16);
  if (options.weighted) block_.Add("weights", args_.weights, args_.tokens * weight_bytes, 4);
  if (!batch_.left_out.empty()) {
    const int id_bytes = options.id_type == EXPERTD_IDS_INT64 ? 8 : 4;
    args_.id_type = options.id_type;
    block_.Add("ids", args_.ids, int64_t{args_.tokens} * args_.shape.topk * id_bytes, id_bytes);
  }
  if (options.bias0) block_.Add("biases[0]", args_.biases[0], args_.tokens * row_bytes, 16);
  if (options.bias1) block_.Add("biases[1]", args_.biases[1], args_.tokens * row_bytes, 16);
  if (options.x_weights && !by_expert()) {
    block_.Add("x_weights", args_.x_weights, rows * (by_token() ? weight_bytes : 4), 4);
    block_.Add("out_weights", args_.out_weights, args_.tokens * weight_bytes, 4);
  }
  Prepare();
}

absl::Status Combine::Stage() {
  const int me = rank_.id();
  if (args_.ids != nullptr) {
    const auto [ids, weights] = reference::MakeGivenIds(batch_, me);
    args_.id_type == EXPERTD_IDS_INT32
        ? block_.Stage(args_.ids, ids)
        : block_.Stage(args_.ids, std::vector<int64_t>(ids.begin(), ids.end()));
    if (args_.weights != nullptr) block_.Stage(args_.weights, weights);
  } else if (args_.weights != nullptr) {
    block_.Stage(args_.weights, reference::MakeInputs(batch_, me).weights);
  }
  for (const int which : {0, 1}) {
    if (args_.biases[which] == nullptr) continue;
    block_.Stage(args_.biases[which], reference::MakeBias(batch_, me, which));
  }
  // After an overflow there are no rows to hand back, and no room for them.
  if (plan_.capacity > args_.capacity) return absl::OkStatus();

  if (args_.x_weights != nullptr)
    block_.Stage(args_.x_weights, reference::MakeXWeights(batch_, me));
  const std::vector<reference::Bf16> rows = reference::MakeExpertOutputs(batch_, me);
  if (sparse_) return sparse_->Write(plan_.runs, rows.data(), kUnread);
  const int64_t hidden = args_.shape.hidden;
  auto* x = reinterpret_cast<reference::Bf16*>(block_.Staged(args_.x));
  for (const reference::RowRun& run : plan_.runs) {
    std::copy_n(&rows[run.delivery * hidden], run.count * hidden, x + run.row * hidden);
  }
  return absl::OkStatus();
}

absl::Status Combine::Submit(expertd_phase phase) {
  expertd_combine_args args = args_;
  args.launch.phase = phase;
  return rank_.group().Combine(args);
}

absl::Status Combine::Check() {
  return reference::CheckCombine(batch_, rank_.id(),
                                 {.out = block_.Found(args_.out),
                                  .out_weights = block_.Found(args_.out_weights),
                                  .weighted = options_.weighted,
                                  .biased = {options_.bias0, options_.bias1}});
}

absl::Status Combine::CheckFailed() {
  const std::span out(static_cast<const reference::Bf16*>(block_.Found(args_.out)),
                      static_cast<size_t>(args_.tokens) * args_.shape.hidden);
  if (std::ranges::all_of(out, reference::IsBf16Nan)) return absl::OkStatus();
  return absl::DataLossError("a failed combine left values in `out` that are not NaN");
}

}  // namespace expertd::test
