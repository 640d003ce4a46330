#include "tests/operations/dispatch.h"

#include <algorithm>
#include <cstring>

namespace expertd::test {
namespace {

int IdBytes(expertd_id_type type) { return type == EXPERTD_IDS_INT64 ? 8 : 4; }

}  // namespace

Dispatch::Dispatch(Rank& rank, reference::Batch batch, const Options& options,
                   const Dispatch* routed)
    : Call(rank, std::move(batch), options),
      args_{.shape = batch_.shape,
            .launch = Launch(),
            .tokens = batch_.tokens(rank.id()),
            .id_type = options.id_type} {
  if (!by_expert()) args_.capacity = plan_.capacity + options.spare_rows;
  if (batch_.expanded()) args_.padding = options.padding;
  args_.alignment = batch_.alignment;
  if (batch_.scale_words() != 0) args_.scale_layout = options.scale_layout;
  if (routed != nullptr) {
    args_.reuse_handle = 1;
    args_.handle = routed->args_.handle;
  } else {
    const auto bytes = Group::HandleBytes(args_.shape, rank.ranks(), args_.tokens, args_.capacity);
    prepared_.Update(bytes.status());
    handle_bytes_ = bytes.value_or(0);
    block_.Add("handle", args_.handle, handle_bytes_, 16);
  }
  AddInputs();
  AddOutputs();
  Prepare();
}

absl::Status Dispatch::Count() {
  EXPERTD_RETURN_IF_ERROR(prepared_);
  expertd_dispatch_args args = {.shape = args_.shape, .launch = Launch(), .tokens = args_.tokens};
  args.ids = args_.ids;
  args.id_type = args_.id_type;
  args.expert_counts = args_.expert_counts;
  args.source_counts = args_.source_counts;
  args.expert_ends = args_.expert_ends;
  args.alignment = args_.alignment;
  EXPERTD_RETURN_IF_ERROR(rank_.group().Count(args));
  EXPERTD_RETURN_IF_ERROR(rank_.Quiet(options_.lane));
  EXPERTD_RETURN_IF_ERROR(block_.Download());
  return reference::CheckDispatch(batch_, rank_.id(), FoundCounts());
}

void Dispatch::AddInputs() {
  const int64_t tokens = args_.tokens;
  const int64_t ids = tokens * args_.shape.topk;
  x_pitch_ = batch_.in_row_bytes() + options_.x_padding;
  if (options_.x_padding != 0) args_.x_stride = x_pitch_;
  block_.Add("x", args_.x, tokens * x_pitch_, 16);
  if (args_.reuse_handle == 0) {
    block_.Add("ids", args_.ids, ids * IdBytes(args_.id_type), IdBytes(args_.id_type));
  }
  if (!by_expert() && !options_.bare) block_.Add("weights", args_.weights, ids * 4, 4);
  if (batch_.to_fp4()) block_.Add("x_scales", args_.x_scales, tokens == 0 ? 0 : 4, 4);
  if (!batch_.opaque()) return;

  const int64_t words = batch_.scale_words();
  if (words == 0) return;
  const bool by_column = options_.x_scales == ScaleOrder::kByColumn;
  const int padding = options_.x_scales == ScaleOrder::kDense ? 0 : 3;
  scale_row_pitch_ = by_column ? 1 : words + padding;
  scale_word_pitch_ = by_column ? tokens + padding : 1;
  if (padding != 0) {
    args_.x_scales_row_stride = scale_row_pitch_;
    args_.x_scales_word_stride = scale_word_pitch_;
  }
  const int64_t span = by_column ? words * scale_word_pitch_ : tokens * scale_row_pitch_;
  block_.Add("x_scales", args_.x_scales, span * 4, 4);
}

void Dispatch::AddOutputs() {
  const int me = rank_.id();
  const int64_t rows = reference::OutputRows(batch_, me, args_.capacity);
  AddExpertRows("out", args_.out, rows, batch_.out_row_bytes());
  block_.Add("out_scales", args_.out_scales,
             reference::OutputScaleBytes(batch_, me, args_.capacity, args_.scale_layout), 4);
  if (options_.bare) return;
  if (by_token()) {
    const int64_t ids = rows * args_.shape.topk;
    block_.Add("out_ids", args_.out_ids, ids * IdBytes(args_.id_type), IdBytes(args_.id_type));
    block_.Add("out_weights", args_.out_weights, ids * 4, 4);
  }
  if (batch_.expanded()) block_.Add("out_weights", args_.out_weights, rows * 4, 4);
  if (batch_.alignment != 0)
    block_.Add("expert_ends", args_.expert_ends, plan_.expert_ends.size() * 4, 4);
  block_.Add("out_tokens", args_.out_tokens, rows * 4, 4);
  block_.Add("expert_counts", args_.expert_counts, plan_.expert_counts.size() * 4, 4);
  block_.Add("source_counts", args_.source_counts, plan_.source_counts.size() * 4, 4);
}

void Dispatch::StageIds() {
  const std::vector<int32_t>& ids = batch_.ids[rank_.id()];
  if (args_.id_type == EXPERTD_IDS_INT32) return block_.Stage(args_.ids, ids);
  block_.Stage(args_.ids, std::vector<int64_t>(ids.begin(), ids.end()));
}

absl::Status Dispatch::Stage() {
  const reference::Inputs inputs = reference::MakeInputs(batch_, rank_.id());
  const int64_t row_bytes = batch_.in_row_bytes();
  const int64_t words = batch_.opaque() ? batch_.scale_words() : 0;
  if (batch_.to_fp4()) block_.Stage(args_.x_scales, inputs.x_scales);
  for (int64_t token = 0; token < args_.tokens; ++token) {
    std::memcpy(block_.Staged(args_.x) + token * x_pitch_, &inputs.x[token * row_bytes], row_bytes);
    for (int64_t word = 0; word < words; ++word) {
      const int64_t at = token * scale_row_pitch_ + word * scale_word_pitch_;
      std::memcpy(block_.Staged(args_.x_scales) + 4 * at, &inputs.x_scales[token * words + word],
                  4);
    }
  }
  if (args_.ids != nullptr) StageIds();
  if (args_.weights != nullptr) block_.Stage(args_.weights, inputs.weights);
  return sparse_ ? sparse_->Write(plan_.runs, nullptr, kPoison) : absl::OkStatus();
}

absl::Status Dispatch::Submit(expertd_phase phase) {
  expertd_dispatch_args args = args_;
  args.launch.phase = phase;
  return rank_.group().Dispatch(args);
}

reference::DispatchOutputs Dispatch::FoundCounts() const {
  return {.capacity = args_.capacity,
          .id_type = args_.id_type,
          .expert_counts = block_.Found(args_.expert_counts),
          .source_counts = block_.Found(args_.source_counts),
          .expert_ends = block_.Found(args_.expert_ends)};
}

absl::Status Dispatch::Check() {
  reference::DispatchOutputs outputs = FoundCounts();
  std::vector<uint8_t> packed;
  if (sparse_) {
    const auto guard_byte = [&](int64_t row) -> std::optional<uint8_t> {
      const bool pads = batch_.expanded() && row < plan_.capacity;
      if (pads && args_.padding == EXPERTD_PADDING_ZERO) return 0;
      if (row < args_.capacity && args_.padding == EXPERTD_PADDING_ZERO_ALL) return 0;
      if (pads && rank_.mode().staged) return std::nullopt;
      return kPoison;
    };
    EXPERTD_ASSIGN_OR_RETURN(packed, sparse_->Read(plan_.runs, guard_byte));
  }
  outputs.packed = sparse_.has_value();
  outputs.out = sparse_ ? packed.data() : block_.Found(args_.out);
  outputs.out_scales = block_.Found(args_.out_scales);
  outputs.scale_layout = args_.scale_layout;
  outputs.out_ids = block_.Found(args_.out_ids);
  outputs.out_weights = block_.Found(args_.out_weights);
  outputs.out_tokens = block_.Found(args_.out_tokens);
  outputs.poison = kPoison;
  outputs.padding = args_.padding;
  outputs.staged = rank_.mode().staged;
  return reference::CheckDispatch(batch_, rank_.id(), outputs);
}

absl::Status Dispatch::CheckFailed() {
  reference::Batch nothing = batch_;
  for (std::vector<int32_t>& ids : nothing.ids) ids.clear();
  reference::DispatchOutputs outputs = FoundCounts();
  outputs.out_ids = block_.Found(args_.out_ids);
  return reference::CheckDispatch(nothing, rank_.id(), outputs);
}

}  // namespace expertd::test
