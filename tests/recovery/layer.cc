#include "tests/recovery/layer.h"

#include <algorithm>

#include "reference/combine.h"
#include "reference/dispatch.h"
#include "tests/support/capture.h"

namespace expertd::test {
namespace {

using reference::Bf16;

constexpr int kTokens = 12;
constexpr int kHidden = 128;
constexpr int kTopk = 3;
constexpr int kLocalExperts = 2;

}  // namespace

Layer::Layer(Group& group, std::unique_ptr<Backend> device)
    : group_(group), info_(group.info()), device_(std::move(device)) {}

absl::StatusOr<std::unique_ptr<Layer>> Layer::Create(Group& group, expertd_backend backend) {
  const bool cuda = backend == EXPERTD_BACKEND_CUDA;
  EXPERTD_ASSIGN_OR_RETURN(auto device,
                           Backend::Open(cuda ? BackendKind::kCuda : BackendKind::kCpu));
  std::unique_ptr<Layer> layer(new Layer(group, std::move(device)));
  EXPERTD_RETURN_IF_ERROR(layer->Prepare(cuda));
  return layer;
}

template <class T>
absl::Status Layer::Allocate(T*& buffer, uint64_t bytes) {
  EXPERTD_ASSIGN_OR_RETURN(void* memory, group_.Allocate(bytes));
  buffer = static_cast<T*>(memory);
  return absl::OkStatus();
}

template <class T>
absl::Status Layer::Upload(const void* to, const std::vector<T>& values) {
  EXPERTD_RETURN_IF_ERROR(device_->Copy(const_cast<void*>(to), values.data(),
                                        values.size() * sizeof(T), stream_.get()));
  return device_->Synchronize(stream_.get());
}

template <class T>
absl::StatusOr<std::vector<T>> Layer::Download(const void* from, uint64_t count) {
  std::vector<T> values(count);
  EXPERTD_RETURN_IF_ERROR(device_->Copy(values.data(), from, count * sizeof(T), stream_.get()));
  EXPERTD_RETURN_IF_ERROR(device_->Synchronize(stream_.get()));
  return values;
}

absl::Status Layer::Prepare(bool capture) {
  EXPERTD_ASSIGN_OR_RETURN(stream_, device_->CreateStream());
  const int ranks = info_.ranks;
  const expertd_shape shape{.layout = EXPERTD_LAYOUT_EXPERT,
                            .hidden = kHidden,
                            .experts = kLocalExperts * ranks,
                            .topk = kTopk,
                            .max_tokens = kTokens};
  const expertd_launch launch{.stream = stream_.get()};
  dispatch_ = {.shape = shape, .launch = launch, .tokens = kTokens};
  combine_ = {.shape = shape, .launch = launch, .tokens = kTokens};
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t handle_bytes,
                           Group::HandleBytes(shape, ranks, kTokens, 0));
  const uint64_t own_bytes = sizeof(Bf16) * kTokens * kHidden;
  const uint64_t expert_bytes = own_bytes * kLocalExperts * ranks;
  for (const absl::Status& status :
       {Allocate(dispatch_.x, own_bytes),
        Allocate(dispatch_.ids, sizeof(int32_t) * kTokens * kTopk),
        Allocate(dispatch_.handle, handle_bytes), Allocate(dispatch_.out, expert_bytes),
        Allocate(dispatch_.expert_counts, sizeof(int32_t) * kLocalExperts),
        Allocate(dispatch_.missing, sizeof(int32_t) * ranks), Allocate(combine_.x, expert_bytes),
        Allocate(combine_.out, own_bytes), Allocate(combine_.missing, sizeof(int32_t) * ranks)}) {
    EXPERTD_RETURN_IF_ERROR(status);
  }
  combine_.handle = dispatch_.handle;
  run_dispatch_ = [this] { return group_.Dispatch(dispatch_); };
  run_combine_ = [this] { return group_.Combine(combine_); };
  if (!capture) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(run_dispatch_, Capture(stream_.get(), run_dispatch_));
  EXPERTD_ASSIGN_OR_RETURN(run_combine_, Capture(stream_.get(), run_combine_));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int>> Layer::Run(const Call& call, const int32_t* missing) {
  EXPERTD_RETURN_IF_ERROR(call());
  EXPERTD_RETURN_IF_ERROR(group_.Quiet(stream_.get()));
  EXPERTD_ASSIGN_OR_RETURN(const auto flags, Download<int32_t>(missing, info_.ranks));
  std::vector<int> ranks;
  for (int rank = 0; rank < info_.ranks; ++rank) {
    if (flags[rank] != 0) ranks.push_back(rank);
  }
  return ranks;
}

absl::StatusOr<Layer::Outcome> Layer::Step(int64_t number) {
  const int rank = info_.rank;
  reference::Batch batch =
      reference::MakeBatch(dispatch_.shape, std::vector<int>(info_.ranks, kTokens),
                           reference::Routing::kUniform, number + 1);
  // Tests give each node the same number of ranks.
  for (int first = 0; first < info_.ranks && info_.policy == EXPERTD_POLICY_FAIL && info_.nodes > 1;
       first += info_.local_ranks) {
    batch.node_starts.push_back(first);
  }
  EXPERTD_RETURN_IF_ERROR(Upload(dispatch_.x, reference::MakeInputs(batch, rank).x));
  EXPERTD_RETURN_IF_ERROR(Upload(dispatch_.ids, batch.ids[rank]));

  Outcome outcome;
  EXPERTD_ASSIGN_OR_RETURN(const std::vector<int> sources, Run(run_dispatch_, dispatch_.missing));
  for (const int source : sources) batch.ids[source].clear();
  const int64_t values = reference::OutputRows(batch, rank, 0) * kHidden;
  EXPERTD_ASSIGN_OR_RETURN(auto rows, Download<Bf16>(dispatch_.out, values));
  EXPERTD_ASSIGN_OR_RETURN(const auto counts,
                           Download<int32_t>(dispatch_.expert_counts, kLocalExperts));
  outcome.difference =
      reference::CheckDispatch(batch, rank, {.out = rows.data(), .expert_counts = counts.data()});

  const std::vector<Bf16> packed = reference::MakeExpertOutputs(batch, rank);
  for (const reference::RowRun& run : reference::MakePlan(batch, rank).runs) {
    std::copy_n(&packed[run.delivery * kHidden], run.count * kHidden, &rows[run.row * kHidden]);
  }
  EXPERTD_RETURN_IF_ERROR(Upload(combine_.x, rows));
  EXPERTD_ASSIGN_OR_RETURN(batch.missing_parts, Run(run_combine_, combine_.missing));
  EXPERTD_ASSIGN_OR_RETURN(const auto sums,
                           Download<Bf16>(combine_.out, uint64_t{kTokens} * kHidden));
  outcome.difference.Update(reference::CheckCombine(batch, rank, {.out = sums.data()}));
  for (const int other : sources) outcome.missing |= uint64_t{1} << other;
  for (const int other : batch.missing_parts) outcome.missing |= uint64_t{1} << other;
  return outcome;
}

}  // namespace expertd::test
