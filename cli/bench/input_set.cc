#include "cli/bench/input_set.h"

#include "reference/combine.h"

namespace expertd::cli {
namespace {

constexpr uint8_t kPoison = 0xA5;

bool ByToken(const expertd_shape& shape) { return shape.layout == EXPERTD_LAYOUT_TOKEN; }

/// Room for the worst routing, as a caller who does not count first must have.
int Capacity(const expertd_shape& shape, int ranks) {
  return ByToken(shape) ? ranks * shape.max_tokens : 0;
}

/// Runs an operation as one call, or as its two halves.
template <class Args>
absl::Status Perform(Member& member, absl::Status (Group::*operation)(Args), Args args) {
  args.launch.stream = member.stream();
  if (member.plan().options.split) {
    args.launch.phase = EXPERTD_PHASE_START;
    EXPERTD_RETURN_IF_ERROR((member.group().*operation)(args));
    args.launch.phase = EXPERTD_PHASE_RECEIVE;
  }
  return (member.group().*operation)(args);
}

template <class T>
const T* DataOrNull(const std::vector<std::byte>& bytes) {
  return bytes.empty() ? nullptr : reinterpret_cast<const T*>(bytes.data());
}

}  // namespace

absl::StatusOr<InputSet::Sizes> InputSet::SizesFor(const expertd_shape& shape, int ranks) {
  // Rank 0 has the most experts, so its sizes do for every rank.
  const reference::Batch batch = {.shape = shape, .ids = std::vector<std::vector<int32_t>>(ranks)};
  const int capacity = Capacity(shape, ranks);
  const uint64_t tokens = shape.max_tokens;
  const uint64_t rows = reference::OutputRows(batch, 0, capacity);
  const uint64_t experts = batch.LocalExperts(0);
  const uint64_t scale_bytes = batch.scale_words() * sizeof(float);
  const uint64_t topk_bytes = shape.topk * sizeof(int32_t);
  const uint64_t bf16_bytes = shape.hidden * sizeof(reference::Bf16);

  Sizes sizes{};
  sizes[kX] = tokens * batch.in_row_bytes();
  if (shape.format == EXPERTD_FORMAT_FP8) sizes[kXScales] = tokens * scale_bytes;
  sizes[kIds] = sizes[kWeights] = tokens * topk_bytes;
  sizes[kExpertOutputs] = rows * bf16_bytes;
  sizes[kOut] = rows * batch.out_row_bytes();
  sizes[kOutScales] = rows * scale_bytes;
  if (ByToken(shape)) sizes[kOutIds] = sizes[kOutWeights] = rows * topk_bytes;
  sizes[kExpertCounts] = experts * sizeof(int32_t);
  sizes[kSourceCounts] = (ByToken(shape) ? 1 : experts) * ranks * sizeof(int32_t);
  EXPERTD_ASSIGN_OR_RETURN(sizes[kHandle],
                           Group::HandleBytes(shape, ranks, shape.max_tokens, capacity));
  sizes[kCombined] = tokens * bf16_bytes;
  return sizes;
}

absl::StatusOr<uint64_t> InputSet::Bytes(const Plan& plan) {
  EXPERTD_ASSIGN_OR_RETURN(const Sizes sizes, SizesFor(plan.shape, plan.ranks));
  uint64_t bytes = 0;
  for (const uint64_t size : sizes) bytes += AlignUp(size, kHeapAlignment);
  return bytes;
}

absl::StatusOr<InputSet> InputSet::Create(Member& member) {
  const Plan& plan = member.plan();
  EXPERTD_ASSIGN_OR_RETURN(const Sizes sizes, SizesFor(plan.shape, plan.ranks));
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t bytes, Bytes(plan));
  EXPERTD_ASSIGN_OR_RETURN(std::byte * next, member.Allocate(bytes));
  InputSet set(member);
  for (int part = 0; part < kParts; ++part) {
    set.parts_[part] = next;
    next += AlignUp(sizes[part], kHeapAlignment);
  }
  return set;
}

absl::Status InputSet::Copy(void* to, const void* from, uint64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(member_->backend().Copy(to, from, bytes, member_->stream()));
  return member_->backend().Synchronize(member_->stream());
}

absl::Status InputSet::Load(reference::Batch batch) {
  const int rank = member_->rank();
  batch_ = std::move(batch);
  received_ = reference::MakePlan(batch_, rank);
  EXPERTD_ASSIGN_OR_RETURN(sizes_, SizesFor(batch_.shape, batch_.ranks()));

  const auto upload = [&](Part part, const auto& values) {
    return Copy(Get(part), values.data(), std::span(values).size_bytes());
  };
  const reference::Inputs inputs = reference::MakeInputs(batch_, rank);
  EXPERTD_RETURN_IF_ERROR(upload(kX, inputs.x));
  EXPERTD_RETURN_IF_ERROR(upload(kXScales, inputs.x_scales));
  EXPERTD_RETURN_IF_ERROR(upload(kIds, batch_.ids[rank]));
  EXPERTD_RETURN_IF_ERROR(upload(kWeights, inputs.weights));

  const std::vector<reference::Bf16> packed = reference::MakeExpertOutputs(batch_, rank);
  const int64_t hidden = batch_.shape.hidden;
  for (const reference::RowRun& run : received_.runs) {
    EXPERTD_RETURN_IF_ERROR(Copy(Get<reference::Bf16>(kExpertOutputs) + run.row * hidden,
                                 &packed[run.delivery * hidden],
                                 run.count * hidden * sizeof(reference::Bf16)));
  }
  return absl::OkStatus();
}

absl::Status InputSet::Poison() {
  Backend& backend = member_->backend();
  const Stream stream = member_->stream();
  const int64_t row_bytes = batch_.out_row_bytes();
  for (const reference::RowRun& run : received_.runs) {
    EXPERTD_RETURN_IF_ERROR(
        backend.Fill(Get(kOut) + run.row * row_bytes, kPoison, run.count * row_bytes, stream));
  }
  for (int part = kOutScales; part < kParts; ++part) {
    EXPERTD_RETURN_IF_ERROR(backend.Fill(parts_[part], kPoison, sizes_[part], stream));
  }
  return backend.Synchronize(stream);
}

// As in a server, weights travel with the rows in the token layout, where the experts apply them,
// and go to combine in the expert layout.

absl::Status InputSet::Dispatch() {
  return Perform(*member_, &Group::Dispatch,
                 {.shape = batch_.shape,
                  .tokens = batch_.tokens(member_->rank()),
                  .capacity = Capacity(batch_.shape, batch_.ranks()),
                  .x = Get(kX),
                  .x_scales = Get(kXScales),
                  .ids = Get(kIds),
                  .weights = ByToken(batch_.shape) ? Get<float>(kWeights) : nullptr,
                  .handle = Get(kHandle),
                  .out = Get(kOut),
                  .out_scales = Get(kOutScales),
                  .out_ids = Get(kOutIds),
                  .out_weights = Get<float>(kOutWeights),
                  .expert_counts = Get<int32_t>(kExpertCounts),
                  .source_counts = Get<int32_t>(kSourceCounts)});
}

absl::Status InputSet::Combine() {
  return Perform(*member_, &Group::Combine,
                 {.shape = batch_.shape,
                  .tokens = batch_.tokens(member_->rank()),
                  .capacity = Capacity(batch_.shape, batch_.ranks()),
                  .handle = Get(kHandle),
                  .x = Get(kExpertOutputs),
                  .weights = ByToken(batch_.shape) ? nullptr : Get<float>(kWeights),
                  .out = Get(kCombined)});
}

absl::Status InputSet::Check() {
  EXPERTD_RETURN_IF_ERROR(member_->group().Quiet(member_->stream()));
  EXPERTD_RETURN_IF_ERROR(CheckDispatch());
  return CheckCombine();
}

absl::StatusOr<std::vector<std::byte>> InputSet::Download(Part part) {
  std::vector<std::byte> bytes(sizes_[part]);
  EXPERTD_RETURN_IF_ERROR(Copy(bytes.data(), Get(part), bytes.size()));
  return bytes;
}

absl::Status InputSet::CheckDispatch() {
  const int64_t row_bytes = batch_.out_row_bytes();
  std::vector<std::byte> packed(rows() * row_bytes);
  for (const reference::RowRun& run : received_.runs) {
    EXPERTD_RETURN_IF_ERROR(Copy(&packed[run.delivery * row_bytes], Get(kOut) + run.row * row_bytes,
                                 run.count * row_bytes));
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto scales, Download(kOutScales));
  EXPERTD_ASSIGN_OR_RETURN(const auto ids, Download(kOutIds));
  EXPERTD_ASSIGN_OR_RETURN(const auto weights, Download(kOutWeights));
  EXPERTD_ASSIGN_OR_RETURN(const auto expert_counts, Download(kExpertCounts));
  EXPERTD_ASSIGN_OR_RETURN(const auto source_counts, Download(kSourceCounts));
  return reference::CheckDispatch(batch_, member_->rank(),
                                  {.capacity = Capacity(batch_.shape, batch_.ranks()),
                                   .out = packed.data(),
                                   .packed = true,
                                   .out_scales = DataOrNull<float>(scales),
                                   .out_ids = DataOrNull<int32_t>(ids),
                                   .out_weights = DataOrNull<float>(weights),
                                   .expert_counts = DataOrNull<int32_t>(expert_counts),
                                   .source_counts = DataOrNull<int32_t>(source_counts),
                                   .poison = kPoison});
}

absl::Status InputSet::CheckCombine() {
  EXPERTD_ASSIGN_OR_RETURN(const auto out, Download(kCombined));
  return reference::CheckCombine(batch_, member_->rank(),
                                 {.out = out.data(), .weighted = !ByToken(batch_.shape)});
}

}  // namespace expertd::cli
