#include "cli/bench/options.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "expertd/client.h"
#include "kernels/abi/limits.h"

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
  constexpr uint64_t kMaxBytesOfSlots = uint64_t{2} << 30;
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t one_round, Group::SlotBytes(plan.shape, plan.ranks));
  const bool affordable = one_round * kSlotsPerSource * plan.ranks <= kMaxBytesOfSlots;
  const bool no_rounds = plan.options.split || plan.options.policy == EXPERTD_POLICY_MASK;
  plan.slot_bytes = plan.options.slot_bytes.value_or(affordable || no_rounds ? one_round : 0);
  return absl::OkStatus();
}

/// The first nodes have one rank more where the ranks do not divide evenly.
absl::Status SettleNodes(Plan& plan) {
  const BenchOptions& options = plan.options;
  const auto refuse = [](const auto&... words) {
    return absl::InvalidArgumentError(absl::StrCat(words...));
  };
  if (plan.ranks < options.nodes || plan.ranks > options.nodes * kMaxNodeRanks) {
    return refuse("--ranks ", plan.ranks, " counts those of all nodes; with --nodes ",
                  options.nodes, " it must be ", options.nodes, " to ",
                  options.nodes * kMaxNodeRanks);
  }
  if (options.node && (*options.node >= options.nodes || options.nodes == 1)) {
    return refuse("--node ", *options.node, " needs --nodes of more than that, and 2 or more");
  }
  if (options.node && options.socket.empty() && options.rendezvous.empty()) {
    return refuse("--node needs --rendezvous HOST:PORT, an address of node 0");
  }
  if (!options.node && options.nodes > 1 && !options.socket.empty()) {
    return refuse(
        "one daemon is one node: with --nodes, give --node as well, or name no daemon by "
        "--socket or $EXPERTD_SOCKET");
  }
  if (!options.socket.empty() &&
      !(options.daemon_flags.empty() && options.peer_secret_file.empty())) {
    return refuse(
        "--daemon-flag and --peer-secret-file are for a private daemon, but --socket or "
        "$EXPERTD_SOCKET names one that runs");
  }
  if (options.nodes == 1 && !options.transport.empty()) return refuse("--transport needs --nodes");
  const int fewest = plan.ranks / options.nodes;
  for (int node = 0; node <= options.nodes; ++node) {
    plan.node_starts.push_back(node * fewest + std::min(node, plan.ranks % options.nodes));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const BenchOptions& options) {
  const bool by_expert = options.layout == EXPERTD_LAYOUT_EXPERT;
  Plan plan = {
      .options = options,
      .ranks = options.ranks.value_or(options.empty ? options.nodes
                                                    : std::max(kDefaultRanks, 2 * options.nodes)),
      .shape = {.layout = options.layout,
                .format = options.format.value_or(by_expert ? EXPERTD_FORMAT_CAST_FP8
                                                            : EXPERTD_FORMAT_FP8),
                .hidden = options.hidden,
                .max_tokens = std::ranges::max(options.tokens)},
      .buffers = options.buffers.value_or(by_expert ? Buffers::kOwn : Buffers::kWindow),
  };
  EXPERTD_RETURN_IF_ERROR(SettleNodes(plan));
  EXPERTD_RETURN_IF_ERROR(SettleRouting(plan));
  EXPERTD_RETURN_IF_ERROR(SettleSlots(plan));
  return plan;
}

}  // namespace expertd::cli
