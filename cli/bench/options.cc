#include "cli/bench/options.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "expertd/client.h"

namespace expertd::cli {
namespace {

/// DeepSeek-V3's, like the default hidden size.
constexpr int kDefaultExperts = 256;
constexpr int kDefaultTopk = 8;
constexpr int kDefaultRanks = 4;

absl::Status SettleRouting(Plan& plan) {
  const BenchOptions& options = plan.options;
  if (options.routing) {
    EXPERTD_ASSIGN_OR_RETURN(
        plan.log,
        ReadRoutingLog(*options.routing, {.topk = options.topk, .experts = options.experts}));
    plan.shape.experts = plan.log->experts;
    plan.shape.topk = plan.log->topk;
    return absl::OkStatus();
  }
  plan.shape.experts = options.experts.value_or(kDefaultExperts);
  plan.shape.topk = options.topk.value_or(std::min(kDefaultTopk, plan.shape.experts));
  if (plan.shape.topk > plan.shape.experts) {
    return absl::InvalidArgumentError(absl::StrFormat("--topk %d is more than the %d experts",
                                                      plan.shape.topk, plan.shape.experts));
  }
  return absl::OkStatus();
}

absl::Status SettleSlots(Plan& plan) {
  constexpr int kSlotsPerSource = 4;
  constexpr uint64_t kMostBytesOfSlots = uint64_t{2} << 30;
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t one_round, Group::SlotBytes(plan.shape, plan.ranks));
  // A split call cannot go in rounds, whatever its slots cost.
  const bool affordable = one_round * kSlotsPerSource * plan.ranks <= kMostBytesOfSlots;
  plan.slot_bytes =
      plan.options.slot_bytes.value_or(affordable || plan.options.split ? one_round : 0);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const BenchOptions& options) {
  const bool by_expert = options.layout == EXPERTD_LAYOUT_EXPERT;
  Plan plan = {
      .options = options,
      .ranks = options.ranks.value_or(options.empty ? 1 : kDefaultRanks),
      .shape = {.layout = options.layout,
                .format = options.format.value_or(by_expert ? EXPERTD_FORMAT_CAST_FP8
                                                            : EXPERTD_FORMAT_FP8),
                .hidden = options.hidden,
                .max_tokens = std::ranges::max(options.tokens)},
      .buffers = options.buffers.value_or(by_expert ? Buffers::kOwn : Buffers::kWindow),
  };
  EXPERTD_RETURN_IF_ERROR(SettleRouting(plan));
  EXPERTD_RETURN_IF_ERROR(SettleSlots(plan));
  return plan;
}

}  // namespace expertd::cli
