#include "cli/bench/member.h"

#include <algorithm>
#include <array>

namespace expertd::cli {

absl::StatusOr<std::unique_ptr<Member>> Member::Join(const Plan& plan, const Team& team, int rank,
                                                     uint64_t heap_bytes) {
  const BenchOptions& options = plan.options;
  std::unique_ptr<Member> member(new Member(plan, team, rank));
  const std::string& socket = plan.sockets[plan.NodeOf(rank)];
  // A join waits for the daemon and for every rank, so first make sure that they will come.
  EXPERTD_ASSIGN_OR_RETURN(member->daemon_, AdminClient::Open(socket));
  EXPERTD_RETURN_IF_ERROR(member->daemon_.CheckHealth());
  EXPERTD_RETURN_IF_ERROR(member->OpenDevice());
  EXPERTD_ASSIGN_OR_RETURN(const std::string rendezvous, member->FindRendezvous());
  EXPERTD_RETURN_IF_ERROR(team.Meet());
  const auto or_null = [](const std::string& text) {
    return text.empty() ? nullptr : text.c_str();
  };
  const uint64_t pipe_bytes = options.node ? Hosts::kMessageBytes : 0;
  const expertd_join_options terms = {.socket = socket.c_str(),
                                      .group = plan.group.c_str(),
                                      .rank = rank,
                                      .ranks = plan.ranks,
                                      .backend = options.backend,
                                      .placement = options.placement,
                                      .entry = options.entry,
                                      .sms = options.sms,
                                      .slot_bytes = plan.slot_bytes,
                                      .heap_bytes = heap_bytes + pipe_bytes,
                                      .timeout_ms = options.timeout_ms,
                                      .park_after_us = options.park_after_us,
                                      .policy = options.policy,
                                      .pipe_bytes = pipe_bytes,
                                      .rendezvous = or_null(rendezvous),
                                      .transport = or_null(options.transport)};
  EXPERTD_ASSIGN_OR_RETURN(member->group_, Group::Join(terms));
  if (options.node) {
    EXPERTD_ASSIGN_OR_RETURN(member->hosts_,
                             Hosts::Create(*member->group_, member->backend(), member->stream()));
  }
  return member;
}

absl::StatusOr<std::string> Member::FindRendezvous() const {
  if (plan_.options.node || plan_.options.nodes == 1) return plan_.options.rendezvous;
  // The parent cannot ask, since gRPC does not survive its fork.
  EXPERTD_ASSIGN_OR_RETURN(const AdminClient first, AdminClient::Open(plan_.sockets[0]));
  EXPERTD_ASSIGN_OR_RETURN(const v1::StatusResponse status, first.Status());
  return status.peer_address();
}

Member::~Member() {
  if (group_) group_->Quiet(stream()).IgnoreError();
}

absl::Status Member::OpenDevice() {
  if (on_gpu()) {
    EXPERTD_ASSIGN_OR_RETURN(gpu_use_, SelectGpu(rank_ - plan_.first_rank(), plan_.host_ranks()));
  }
  EXPERTD_ASSIGN_OR_RETURN(backend_,
                           Backend::Open(on_gpu() ? BackendKind::kCuda : BackendKind::kCpu));
  EXPERTD_ASSIGN_OR_RETURN(stream_, backend_->CreateStream());
  return absl::OkStatus();
}

bool Member::engine_runs_commands() const {
  return plan_.options.entry == EXPERTD_ENTRY_GRPC ||
         group_->info().placement == EXPERTD_PLACEMENT_DAEMON;
}

bool Member::time_sliced() const {
  return on_gpu() && !gpu_use_.mps &&
         (plan_.host_ranks() > gpu_use_.gpus || engine_runs_commands());
}

absl::StatusOr<std::byte*> Member::Allocate(uint64_t bytes) {
  if (plan_.buffers == Buffers::kWindow) {
    EXPERTD_ASSIGN_OR_RETURN(void* buffer, group_->Allocate(bytes));
    return static_cast<std::byte*>(buffer);
  }
  Mapping& memory = own_memory_.emplace_back();
  const bool registers = plan_.buffers == Buffers::kOwn && engine_runs_commands();
  if (!on_gpu() && registers) {
    // An engine can map host memory only through a descriptor.
    bytes = AlignUp(bytes, kWindowAlignment);
    EXPERTD_ASSIGN_OR_RETURN(const Fd fd, backend_->CreateShared(bytes));
    EXPERTD_ASSIGN_OR_RETURN(memory, backend_->MapShared(std::array{fd.get()}, bytes));
    EXPERTD_RETURN_IF_ERROR(group_->Register(memory.get(), bytes, fd.get()));
    return memory.get();
  }
  EXPERTD_ASSIGN_OR_RETURN(memory, backend_->Allocate(bytes));
  if (registers) EXPERTD_RETURN_IF_ERROR(group_->Register(memory.get(), bytes));
  return memory.get();
}

absl::StatusOr<double> Member::Max(double value) {
  EXPERTD_ASSIGN_OR_RETURN(value, team_.Max(rank_ - plan_.first_rank(), value));
  return AcrossHosts(value, [](double a, double b) { return std::max(a, b); });
}

absl::StatusOr<double> Member::Sum(double value) {
  EXPERTD_ASSIGN_OR_RETURN(value, team_.Sum(rank_ - plan_.first_rank(), value));
  return AcrossHosts(value, [](double a, double b) { return a + b; });
}

absl::StatusOr<double> Member::AcrossHosts(double value, double (*fold)(double, double)) {
  if (!plan_.options.node) return value;
  double all = 0;
  if (leads()) {
    const auto leaders = std::span(plan_.node_starts).first(plan_.options.nodes);
    EXPERTD_ASSIGN_OR_RETURN(
        const auto texts,
        hosts_->Gather(leaders, {reinterpret_cast<const char*>(&value), sizeof value}));
    for (const std::string& text : texts) {
      text.copy(reinterpret_cast<char*>(&value), sizeof value);
      all = fold(all, value);
    }
  }
  return team_.Sum(rank_ - plan_.first_rank(), all);
}

Report Member::NewReport() const {
  const expertd_group_info info = group_->info();
  Report report;
  report.set_backend(kBackendNames[plan_.options.backend]);
  report.set_device(backend_->name());
  report.set_ranks(plan_.ranks);
  report.set_gpus(gpu_use_.gpus);
  report.set_ranks_share_gpu(on_gpu() && plan_.host_ranks() > gpu_use_.gpus);
  report.set_mps(gpu_use_.mps);
  report.set_placement(kPlacementNames[info.placement]);
  report.set_placement_reason(info.placement_reason);
  report.set_entry(kEntryNames[plan_.options.entry]);
  report.set_sms(info.sms);
  report.set_slot_bytes(static_cast<double>(info.slot_bytes));
  report.set_policy(kPolicyNames[plan_.options.policy]);
  report.set_nodes(plan_.options.nodes);
  report.set_hosts(plan_.options.node ? plan_.options.nodes : 1);
  if (plan_.options.nodes > 1) {
    report.set_transport(info.transport);
    report.set_transport_reason(info.transport_reason);
  }
  return report;
}

}  // namespace expertd::cli
