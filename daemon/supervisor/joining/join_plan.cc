#include "daemon/supervisor/joining/join_plan.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/common/log.h"
#include "daemon/peer/address.h"
#include "daemon/supervisor/joining/memory_limit.h"
#include "daemon/supervisor/joining/transport_choice.h"
#include "daemon/supervisor/machines/group_state.h"
#include "daemon/transport/kinds.h"
#include "kernels/host/commands.h"
#include "proto/convert.h"

namespace expertd {
namespace {

constexpr int64_t kMaxNameBytes = 128;

absl::Status CheckRange(const char* what, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d, but must be from %d to %d", what, value, least, most));
}

absl::Status CheckFields(const v1::JoinRequest& request) {
  if (request.protocol_version() != 0 && request.protocol_version() != kProtocolVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the client has protocol version %d, and the daemon (expertd %s) has version %d; install "
        "the same release of both",
        request.protocol_version(), EXPERTD_VERSION, kProtocolVersion));
  }
  EXPERTD_RETURN_IF_ERROR(
      CheckRange("the length of `group`", std::ssize(request.group()), 1, kMaxNameBytes));
  EXPERTD_RETURN_IF_ERROR(
      CheckRange("the length of `device`", std::ssize(request.device()), 0, kMaxNameBytes));
  EXPERTD_RETURN_IF_ERROR(CheckRange("`ranks`", request.ranks(), 1, kMaxRanks));
  if (request.ranks() > kMaxNodeRanks && request.rendezvous().empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "`ranks` is %d, but a node holds at most %d ranks of a group, and without a `rendezvous` a "
        "group lies on one node",
        request.ranks(), kMaxNodeRanks));
  }
  EXPERTD_RETURN_IF_ERROR(CheckRange("`rank`", request.rank(), 0, request.ranks() - 1));
  EXPERTD_RETURN_IF_ERROR(CheckRange("`backend`", request.backend(), 0, v1::Backend_MAX));
  EXPERTD_RETURN_IF_ERROR(CheckRange("`placement`", request.placement(), 0, v1::Placement_MAX));
  EXPERTD_RETURN_IF_ERROR(CheckRange("`entry`", request.entry(), 0, v1::Entry_MAX));
  EXPERTD_RETURN_IF_ERROR(CheckRange("`policy`", request.policy(), 0, v1::Policy_MAX));
  EXPERTD_RETURN_IF_ERROR(CheckRange("`sms`", request.sms(), 0, kMaxSms));
  EXPERTD_RETURN_IF_ERROR(
      CheckRange("`initial_ranks`", request.initial_ranks(), 0, request.ranks()));
  EXPERTD_RETURN_IF_ERROR(CheckRange("`node_ranks`", request.node_ranks(), 0, kMaxNodeRanks));
  const bool partial = InitialRanks(request) < request.ranks();
  if ((partial || request.standby()) && request.policy() != v1::POLICY_MASK) {
    return absl::InvalidArgumentError(absl::StrCat(
        partial ? "`initial_ranks`" : "`standby`",
        " needs the policy mask, since under fail a group runs only with all its ranks"));
  }
  if (partial && request.rendezvous().empty() &&
      InRange(request.node_ranks() - 1, request.ranks() - 1)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "`node_ranks` is %d, but without a `rendezvous` all %d ranks lie on one node",
        request.node_ranks(), request.ranks()));
  }
  if (request.timeout_ms() < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("`timeout_ms` is %d, but must not be negative", request.timeout_ms()));
  }
  if (request.regroup_ms() < 0 ||
      (request.regroup_ms() > 0 && request.policy() != v1::POLICY_MASK)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("`regroup_ms` is %d, but must be 0, or positive with the policy mask",
                        request.regroup_ms()));
  }
  if (request.first_sequence() > kMaxFirstSequence) {
    return absl::InvalidArgumentError(
        absl::StrFormat("`first_sequence` is %d, but must be at most %d", request.first_sequence(),
                        kMaxFirstSequence));
  }
  if (!request.rendezvous().empty() && request.rendezvous() != kOwnRendezvous) {
    EXPERTD_RETURN_IF_ERROR(ParseAddress("`rendezvous`", request.rendezvous(), 1).status());
  }
  return CheckTransportName("`transport`", request.transport());
}

void FillDefaults(const Settings& settings, v1::JoinRequest& request) {
  if (request.backend() == v1::BACKEND_UNSPECIFIED) request.set_backend(v1::BACKEND_CPU);
  if (request.entry() == v1::ENTRY_UNSPECIFIED) {
    request.set_entry(request.protocol_version() == 0 ? v1::ENTRY_GRPC : v1::ENTRY_DOORBELL);
  }
  if (request.policy() == v1::POLICY_UNSPECIFIED) request.set_policy(v1::POLICY_FAIL);
  if (request.rendezvous().empty()) request.set_rendezvous(settings.rendezvous);
  if (request.transport().empty()) request.set_transport(settings.transport);
  if (request.timeout_ms() == 0)
    request.set_timeout_ms(absl::ToInt64Milliseconds(settings.timeout));
  if (request.park_after_us() == 0) {
    request.set_park_after_us(absl::ToInt64Microseconds(settings.park_after));
  }
}

void ChoosePlacement(JoinPlan& plan, const std::string& transport) {
  if (plan.request.placement() != v1::PLACEMENT_UNSPECIFIED) {
    plan.placement_reason = "the worker asked for it";
    return;
  }
  if (const TransportKind* kind = FindTransport(transport); kind && kind->needs_daemon_placement) {
    plan.request.set_placement(v1::PLACEMENT_DAEMON);
    plan.placement_reason = absl::StrCat("the transport ", transport, " needs the engine's kernel");
    return;
  }
  plan.request.set_placement(v1::PLACEMENT_INLINE);
  plan.placement_reason =
      "no transport needs the engine's kernel, and inline is faster and keeps faults in one "
      "process";
}

const char* PolicyName(const JoinPlan& plan) {
  return plan.layout.policy == Policy::kMask ? "mask" : "fail";
}

const char* BackendName(const JoinPlan& plan) {
  return plan.request.backend() == v1::BACKEND_CUDA ? "cuda" : "cpu";
}

}  // namespace

absl::StatusOr<JoinPlan> PlanJoin(const v1::JoinRequest& request, const Settings& settings) {
  v1::JoinRequest asked = request;
  FillDefaults(settings, asked);
  if (!asked.rendezvous().empty() && settings.peer_listen.empty()) {
    return absl::FailedPreconditionError(
        "the join names a rendezvous, but this daemon has no peer service; start expertd with "
        "--peer-listen");
  }
  EXPERTD_ASSIGN_OR_RETURN(JoinPlan plan, SettleJoin(asked));
  // With a rendezvous, only the group's table will say how many of its ranks are here.
  EXPERTD_RETURN_IF_ERROR(CheckWindowsFit(plan, asked.rendezvous().empty() ? asked.ranks() : 1));
  return plan;
}

absl::Status CheckWindowsFit(const JoinPlan& plan, int local_ranks) {
  if (plan.request.backend() != v1::BACKEND_CPU) return absl::OkStatus();
  const std::optional<MemoryLimit> limit = FindMemoryLimit();
  const uint64_t each = plan.layout.bytes();
  if (!limit || each <= limit->bytes / local_ranks) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the windows of group %s need %d MiB of this node's memory (%d of %d MiB), but %s is %d MiB; "
      "join with smaller `slot_bytes`, `heap_bytes` or `pipe_bytes`",
      Quoted(plan.request.group()), local_ranks * (each >> 20), local_ranks, each >> 20,
      limit->source, limit->bytes >> 20));
}

absl::StatusOr<JoinPlan> SettleJoin(const v1::JoinRequest& asked, int nodes,
                                    const std::string& transport) {
  EXPERTD_RETURN_IF_ERROR(CheckFields(asked));
  JoinPlan plan{asked, asked};
  const v1::JoinRequest& request = plan.request;
  EXPERTD_ASSIGN_OR_RETURN(
      plan.layout, MakeWindowLayout(request.ranks(), request.slot_bytes(), request.heap_bytes()));
  plan.layout.policy = FromWireEnum<Policy>(request.policy());
  EXPERTD_RETURN_IF_ERROR(AddPipes(plan.layout, request.pipe_bytes(), request.pipe_depth()));
  plan.layout.nodes = nodes;
  plan.layout.high_throughput_only = request.high_throughput_only();
  ChoosePlacement(plan, transport);
  return plan;
}

std::string WarningOfPlacement(const JoinPlan& plan, bool engine_is_time_sliced) {
  const v1::JoinRequest& request = plan.request;
  const bool worker_is_time_sliced = request.time_sliced() && request.entry() != v1::ENTRY_GRPC;
  if (request.placement() != v1::PLACEMENT_DAEMON ||
      (!engine_is_time_sliced && !worker_is_time_sliced)) {
    return "";
  }
  return absl::StrFormat(
      "rank %d of group %s has the daemon placement, because %s, but %s without MPS. Worker and "
      "engine then take turns on the GPU, and each call takes milliseconds. Start "
      "`nvidia-cuda-mps-control -d` and give the daemon and the worker the same "
      "CUDA_MPS_PIPE_DIRECTORY, or take the inline placement and a transport that allows it",
      plan.rank(), Quoted(request.group()), plan.placement_reason,
      engine_is_time_sliced ? "its daemon runs" : "its worker runs");
}

absl::Status CheckAgreement(const JoinPlan& present, const JoinPlan& newcomer) {
  const auto disagree = [&](const char* field, const absl::AlphaNum& first,
                            const absl::AlphaNum& second) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the ranks of group ", Quoted(present.request.group()), " disagree on `", field, "`: rank ",
        present.rank(), " has ", first, ", and rank ", newcomer.rank(), " has ", second));
  };
  const WindowLayout& ours = present.layout;
  const WindowLayout& theirs = newcomer.layout;
  if (ours.ranks != theirs.ranks) return disagree("ranks", ours.ranks, theirs.ranks);
  if (present.request.backend() != newcomer.request.backend()) {
    return disagree("backend", BackendName(present), BackendName(newcomer));
  }
  if (ours.slot_bytes != theirs.slot_bytes) {
    return disagree("slot_bytes", ours.slot_bytes, theirs.slot_bytes);
  }
  if (ours.heap_bytes != theirs.heap_bytes) {
    return disagree("heap_bytes", ours.heap_bytes, theirs.heap_bytes);
  }
  if (present.request.first_sequence() != newcomer.request.first_sequence()) {
    return disagree("first_sequence", present.request.first_sequence(),
                    newcomer.request.first_sequence());
  }
  if (ours.policy != theirs.policy) {
    return disagree("policy", PolicyName(present), PolicyName(newcomer));
  }
  if (present.request.regroup_ms() != newcomer.request.regroup_ms()) {
    return disagree("regroup_ms", present.request.regroup_ms(), newcomer.request.regroup_ms());
  }
  if (ours.pipe_bytes != theirs.pipe_bytes) {
    return disagree("pipe_bytes", ours.pipe_bytes, theirs.pipe_bytes);
  }
  if (ours.pipe_depth != theirs.pipe_depth) {
    return disagree("pipe_depth", ours.pipe_depth, theirs.pipe_depth);
  }
  if (ours.high_throughput_only != theirs.high_throughput_only) {
    return disagree("high_throughput_only", int{ours.high_throughput_only},
                    int{theirs.high_throughput_only});
  }
  if (InitialRanks(present.request) != InitialRanks(newcomer.request)) {
    return disagree("initial_ranks", InitialRanks(present.request), InitialRanks(newcomer.request));
  }
  if (present.request.node_ranks() != newcomer.request.node_ranks()) {
    return disagree("node_ranks", present.request.node_ranks(), newcomer.request.node_ranks());
  }
  // One daemon may have several addresses, so only whether a rendezvous is named must agree.
  const std::string& rendezvous = present.request.rendezvous();
  if (rendezvous.empty() != newcomer.request.rendezvous().empty()) {
    return disagree("rendezvous", Quoted(rendezvous), Quoted(newcomer.request.rendezvous()));
  }
  if (!rendezvous.empty() && present.request.transport() != newcomer.request.transport()) {
    return disagree("transport", present.request.transport(), newcomer.request.transport());
  }
  return absl::OkStatus();
}

}  // namespace expertd
