#include "client/member.h"

#include <fcntl.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/arguments.h"
#include "client/errors.h"
#include "kernels/host/commands.h"
#include "kernels/host/failures.h"
#include "kernels/protocol/atomics.h"

namespace expertd::client {

absl::StatusOr<std::unique_ptr<Member>> Member::Join(const Settings& settings) {
  const expertd_join_options& options = settings.options;
  const BackendKind kind =
      options.backend == EXPERTD_BACKEND_CUDA ? BackendKind::kCuda : BackendKind::kCpu;
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, Backend::Open(kind));
  EXPERTD_RETURN_IF_ERROR(CheckRange("sms", options.sms, 0, backend->max_sms()));
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Session> session,
                           Session::Join(settings, backend->device()));

  absl::Cleanup leave = [&session] { session->Leave().IgnoreError(); };
  EXPERTD_ASSIGN_OR_RETURN(const GroupFds fds, session->FetchFds());
  EXPERTD_ASSIGN_OR_RETURN(GroupMemory memory,
                           GroupMemory::Map(*backend, fds, session->terms().layout, options.rank));
  std::move(leave).Cancel();
  return std::unique_ptr<Member>(
      new Member(options, std::move(backend), std::move(session), std::move(memory)));
}

Member::Member(const expertd_join_options& options, std::unique_ptr<Backend> backend,
               std::unique_ptr<Session> session, GroupMemory memory)
    : group_(options.group),
      entry_(options.entry),
      session_(std::move(session)),
      terms_(session_->terms()),
      backend_(std::move(backend)),
      max_sms_(backend_->max_sms()),
      memory_(std::move(memory)),
      regions_(memory_.view()) {}

absl::Status Member::Leave(std::unique_ptr<Member> member) {
  Replace(member->memory_.board().abort, static_cast<uint64_t>(Abort::kNone),
          static_cast<uint64_t>(Abort::kCancelled));
  // Every wait that a call can be in sees the abort or has a deadline.
  while (member->uses_ > 0) absl::SleepFor(absl::Milliseconds(1));
  const std::unique_ptr<Session> session = std::move(member->session_);
  member.reset();
  return session->Leave();
}

expertd_group_info Member::info() const {
  return {.size = sizeof(expertd_group_info),
          .rank = memory_.view().rank,
          .ranks = terms_.layout.ranks,
          .placement = terms_.placement,
          .sms = terms_.sms,
          .placement_reason = terms_.placement_reason.c_str(),
          .slot_bytes = terms_.layout.slot_bytes,
          .heap_bytes = terms_.layout.heap_bytes,
          .window_bytes = terms_.layout.bytes()};
}

absl::StatusOr<void*> Member::Allocate(uint64_t bytes) {
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t offset, session_->Allocate(bytes));
  return memory_.view().heap() + offset;
}

absl::Status Member::Free(void* buffer) {
  const uint64_t offset =
      reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(memory_.view().heap());
  if (offset < terms_.layout.heap_bytes) return session_->Free(offset);
  return absl::InvalidArgumentError(absl::StrFormat(
      "`buffer` at %p does not come from expertd_alloc() on group \"%s\"", buffer, group_));
}

absl::Status Member::Register(void* buffer, uint64_t bytes, std::optional<int> fd) {
  if (fd && fcntl(*fd, F_GETFD) < 0) {
    return absl::InvalidArgumentError(absl::StrFormat("`fd` is %d, which is not open", *fd));
  }
  absl::MutexLock lock(&registration_);
  EXPERTD_RETURN_IF_ERROR(regions_.CheckNew(buffer, bytes));
  uint32_t region = 0;
  if (fd) {
    EXPERTD_ASSIGN_OR_RETURN(region, session_->RegisterFd(*fd, bytes));
  } else {
    EXPERTD_ASSIGN_OR_RETURN(const IpcHandle handle, backend_->ExportIpc(buffer, bytes));
    EXPERTD_ASSIGN_OR_RETURN(region, session_->RegisterIpc(handle, bytes));
  }
  regions_.Add(buffer, bytes, region);
  return absl::OkStatus();
}

absl::Status Member::Unregister(void* buffer) {
  absl::MutexLock lock(&registration_);
  EXPERTD_ASSIGN_OR_RETURN(const uint32_t region, regions_.Remove(buffer));
  return session_->Unregister(region);
}

absl::Status Member::Submit(Command command, const expertd_launch& launch) {
  const View& view = memory_.view();
  EXPERTD_RETURN_IF_ERROR(CheckRange("sms", launch.sms, 0, max_sms_));
  EXPERTD_RETURN_IF_ERROR(CheckCommand(view, command));
  EXPERTD_RETURN_IF_ERROR(CheckServed());
  const bool doorbell = entry_ == EXPERTD_ENTRY_DOORBELL;
  if (doorbell && terms_.placement == EXPERTD_PLACEMENT_INLINE) {
    return backend_->Run(view, command, launch.sms == 0 ? terms_.sms : launch.sms, launch.stream);
  }
  EXPERTD_RETURN_IF_ERROR(regions_.Translate(command));
  if (doorbell) return backend_->Ring(view, command.lane, command, launch.stream);
  EXPERTD_RETURN_IF_ERROR(backend_->Synchronize(launch.stream));
  return session_->Launch(command, launch.sms);
}

// The Quiet RPC has no part here, since each Launch has waited already. It would also wait for the
// other lane, and two ranks with a thread on each lane could then wait for each other.
absl::Status Member::Quiet(Stream stream) {
  EXPERTD_RETURN_IF_ERROR(backend_->Synchronize(stream));
  return Check();
}

absl::Status Member::Check() {
  const std::optional<Failure> failure = TakeFailure(memory_.board());
  if (!failure) return CheckServed();
  const GroupNames names{.group = group_,
                         .rank = memory_.view().rank,
                         .describe_rank = [this](int rank) { return DescribeRank(rank); }};
  return WithFailure(FailureStatus(*failure, names), *failure);
}

absl::Status Member::CheckServed() const {
  const auto abort = static_cast<Abort>(LoadRelaxed(memory_.board().abort));
  if (abort == Abort::kNone) return absl::OkStatus();
  const std::string who = absl::StrFormat("rank %d of group \"%s\"", memory_.view().rank, group_);
  if (abort == Abort::kCancelled) {
    return absl::CancelledError(who + " is cancelled: it is leaving, or its daemon has stopped");
  }
  return absl::UnavailableError("the engine of " + who +
                                " has ended; the daemon's log says why. Leave and join again");
}

std::string Member::DescribeRank(int rank) const {
  const std::vector<int>& pids = terms_.worker_pids;
  if (!InRange(rank, std::ssize(pids)) || pids[rank] == 0) return "";
  return absl::StrFormat("pid %d", pids[rank]);
}

}  // namespace expertd::client
