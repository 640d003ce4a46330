#include "cli/bench/member.h"

#include <array>

namespace expertd::cli {

absl::StatusOr<std::unique_ptr<Member>> Member::Join(const Plan& plan, const Team& team,
                                                     const std::string& group, int rank,
                                                     uint64_t heap_bytes, uint64_t staging_bytes) {
  const BenchOptions& options = plan.options;
  std::unique_ptr<Member> member(new Member(plan, team, rank));
  // A join waits for the daemon and for every rank, so first make sure that they will come.
  EXPERTD_ASSIGN_OR_RETURN(member->daemon_, AdminClient::Open(options.socket));
  EXPERTD_RETURN_IF_ERROR(member->daemon_.CheckHealth());
  EXPERTD_RETURN_IF_ERROR(member->OpenDevice());
  EXPERTD_RETURN_IF_ERROR(team.Meet());
  EXPERTD_ASSIGN_OR_RETURN(member->group_, Group::Join({.socket = options.socket.c_str(),
                                                        .group = group.c_str(),
                                                        .rank = rank,
                                                        .ranks = plan.ranks,
                                                        .backend = options.backend,
                                                        .placement = options.placement,
                                                        .entry = options.entry,
                                                        .sms = options.sms,
                                                        .slot_bytes = plan.slot_bytes,
                                                        .heap_bytes = heap_bytes,
                                                        .timeout_ms = options.timeout_ms,
                                                        .park_after_us = options.park_after_us,
                                                        .staging_bytes = staging_bytes}));
  return member;
}

Member::~Member() {
  if (group_) group_->Quiet(stream()).IgnoreError();
}

absl::Status Member::OpenDevice() {
  if (on_gpu()) {
    EXPERTD_ASSIGN_OR_RETURN(gpu_use_, SelectGpu(rank_, plan_.ranks));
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
  return on_gpu() && !gpu_use_.mps && (plan_.ranks > gpu_use_.gpus || engine_runs_commands());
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

Report Member::NewReport() const {
  const expertd_group_info info = group_->info();
  Report report;
  report.set_backend(kBackendNames[plan_.options.backend]);
  report.set_device(backend_->name());
  report.set_ranks(plan_.ranks);
  report.set_gpus(gpu_use_.gpus);
  report.set_ranks_share_gpu(on_gpu() && plan_.ranks > gpu_use_.gpus);
  report.set_mps(gpu_use_.mps);
  report.set_placement(kPlacementNames[info.placement]);
  report.set_placement_reason(info.placement_reason);
  report.set_entry(kEntryNames[plan_.options.entry]);
  report.set_sms(info.sms);
  report.set_slot_bytes(static_cast<double>(info.slot_bytes));
  return report;
}

}  // namespace expertd::cli
