#include "client/member.h"

#include <fcntl.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "client/arguments.h"
#include "client/errors.h"
#include "client/signals.h"
#include "client/tally.h"
#include "kernels/abi/atomics.h"
#include "kernels/host/commands.h"
#include "kernels/host/detail.h"
#include "kernels/host/failures.h"
#include "kernels/host/overlaps.h"

namespace expertd::client {
namespace {

std::string ExplainPlacement(const Terms& terms, const absl::Status& peer_access) {
  if (peer_access.ok()) return terms.placement_reason;
  return absl::StrFormat("%s; the worker maps only its own window (%s)", terms.placement_reason,
                         peer_access.message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Member>> Member::Join(const Settings& settings,
                                                     std::shared_ptr<Streams> streams) {
  const expertd_join_options& options = settings.options;
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend,
                           Backend::Open(settings.backend, settings.device));
  EXPERTD_RETURN_IF_ERROR(CheckRange("sms", options.sms, 0, backend->max_sms()));
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Session> session, Session::Join(settings, *backend));

  absl::Cleanup leave = [&session] { session->Leave().IgnoreError(); };
  EXPERTD_ASSIGN_OR_RETURN(NodeFiles files, session->FetchFds());
  EXPERTD_ASSIGN_OR_RETURN(GroupMemory memory,
                           GroupMemory::Map(*backend, files, session->terms(), options.rank));
  std::move(leave).Cancel();
  std::unique_ptr<Member> member(new Member(options, std::move(backend), std::move(session),
                                            std::move(memory), std::move(files.fds.board)));
  member->streams_ = std::move(streams);
  absl::Status status = member->CheckPeerAccess();
  if (status.ok()) {
    status = member->route_ ? member->route_->Reserve(options.staging_bytes)
                            : member->backend_->LoadKernels(member->view().layout);
  }
  if (status.ok()) return member;
  Leave(std::move(member)).IgnoreError();
  return status;
}

Member::Member(const expertd_join_options& options, std::unique_ptr<Backend> backend,
               std::unique_ptr<Session> session, GroupMemory memory, Fd board)
    : group_(options.group),
      session_(std::move(session)),
      terms_(session_->terms()),
      backend_(std::move(backend)),
      max_sms_(backend_->max_sms()),
      by_doorbell_(options.entry != EXPERTD_ENTRY_GRPC),
      memory_(std::move(memory)),
      placement_reason_(ExplainPlacement(terms_, memory_.peer_access())),
      stands_by_(options.standby != 0),
      lifeline_(std::move(board), memory_.board(), session_->interruption()),
      failures_(memory_.board()),
      regions_(memory_.view()) {
  session_->WatchEngine(
      [file = lifeline_.file()] { return IsHeld(file->get(), Lifeline::kEngine); });
  if (!by_doorbell_ || terms_.placement == EXPERTD_PLACEMENT_DAEMON) {
    route_.emplace(memory_, *backend_, *session_, regions_, options.entry);
    // Under the policy `fail`, any call may be a zero-copy one while the worker maps its peers.
    needs_peers_ = memory_.peer_access().ok() && !terms_.layout.masks();
  }
}

absl::Status Member::UpdateWindows() {
  EXPERTD_RETURN_IF_ERROR(memory_.Update(*session_, needs_peers_));
  return CheckPeerAccess();
}

absl::Status Member::CheckPeerAccess() const {
  if (memory_.peer_access().ok() || !needs_peers_) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "rank %d of group \"%s\" cannot map the windows of its node's other ranks: %s. That happens "
      "to a process which can open only its own GPU. Either %s, or let each rank open all of the "
      "group's GPUs "
      "on the node: by one ResourceClaim on Kubernetes, or by --gpus-per-node under Slurm",
      view().rank, group_, memory_.peer_access().message(),
      route_ ? "leave and join again, which then does without them"
             : "set EXPERTD_PLACEMENT=daemon, where only the engines need them"));
}

absl::Status Member::Leave(std::unique_ptr<Member> member) {
  const std::unique_ptr<Session> session = std::move(member->session_);
  member.reset();
  return session->Leave();
}

void Member::Interrupt() {
  watcher_.Stop();
  session_->interruption().Raise();
  lifeline_.SetAbort(Abort::kCancelled);
}

absl::Status Member::Cancel() {
  Interrupt();
  return session_->Leave();
}

expertd_group_info Member::info() const {
  return {.size = sizeof(expertd_group_info),
          .rank = memory_.view().rank,
          .ranks = terms_.layout.ranks,
          .placement = terms_.placement,
          .sms = terms_.sms,
          .placement_reason = placement_reason_.c_str(),
          .slot_bytes = terms_.layout.slot_bytes,
          .heap_bytes = terms_.layout.heap_bytes,
          .window_bytes = terms_.layout.bytes(),
          .waited_ns = memory_.view().control(memory_.view().rank).waited_ns,
          .masked = memory_.view().control(memory_.view().rank).masked,
          .policy = static_cast<expertd_policy>(terms_.layout.policy),
          .nodes = terms_.layout.nodes,
          .first_local_rank = memory_.view().first_local(),
          .local_ranks = memory_.view().locals(),
          .transport = terms_.transport.c_str(),
          .transport_reason = terms_.transport_reason.c_str(),
          .warning = terms_.warning.c_str()};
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

absl::Status Member::Submit(const Command& command, const expertd_launch& launch,
                            const RowSignals& signals) {
  const View& view = memory_.view();
  const Prepared* const prepared = precedents_.Find(command, SmsOf(launch));
  if (prepared == nullptr) {
    EXPERTD_RETURN_IF_ERROR(CheckRange("sms", launch.sms, 0, max_sms_));
    EXPERTD_RETURN_IF_ERROR(CheckCommand(view, command));
  }
  if (const Abort abort = AbortOfRank(); abort != Abort::kNone) {
    if (route_) route_->AwaitStarted(command, launch);
    return StatusOf(abort);
  }
  if (signals.words != nullptr) {
    EXPERTD_RETURN_IF_ERROR(CheckOverlaps(view, command));
    if (by_doorbell_ && memory_.peer_access().ok() && CanSendAsSignalled(view, command)) {
      return SendAsSignalled(command, launch, signals);
    }
    EXPERTD_RETURN_IF_ERROR(backend_->Gate(view, command, signals, launch.stream));
  }
  Fusion& fusion = fusions_[command.lane];
  if (const auto offer = fusion.Take(*backend_, view, command, launch.stream)) {
    if (!route_) return backend_->RunInstead(view, offer->whole, SmsOf(launch), offer->node);
    EXPERTD_ASSIGN_OR_RETURN(const bool fused, route_->Fuse(offer->whole, offer->node));
    if (fused) return absl::OkStatus();
  }
  EXPERTD_RETURN_IF_ERROR(prepared != nullptr
                              ? backend_->RunPrepared(view, command, *prepared, launch.stream)
                              : Queue(command, launch));
  if (command.phase == Phase::kSend) fusion.Offer(*backend_, command, launch.stream);
  return absl::OkStatus();
}

absl::Status Member::Queue(Command command, const expertd_launch& launch) {
  if (route_) return route_->Submit(command, launch);
  EXPERTD_RETURN_IF_ERROR(SettleOverlaps(view(), command));
  EXPERTD_ASSIGN_OR_RETURN(const Prepared prepared,
                           backend_->Prepare(view(), command, SmsOf(launch)));
  precedents_.Add(view(), command, prepared);
  return backend_->RunPrepared(view(), command, prepared, launch.stream);
}

absl::Status Member::SendAsSignalled(Command command, expertd_launch launch,
                                     const RowSignals& signals) {
  // The send half writes to peers from the worker's own stream, in either placement.
  needs_peers_.store(true, std::memory_order_relaxed);
  Command receive = command;
  const bool receives = std::exchange(command.phase, Phase::kSend) == Phase::kBoth;
  const auto send = [&] { return backend_->RunSignalled(view(), command, signals, launch.stream); };
  if (!receives) return send();
  receive.phase = Phase::kReceive;
  if (route_) return route_->Submit(receive, launch, send);
  EXPERTD_RETURN_IF_ERROR(send());
  if (Queue(receive, launch).ok()) return absl::OkStatus();
  // The stream's green context has too few SMs. The send half is already queued, so the call cannot
  // be refused, and the receive half takes the send half's SM count.
  launch.sms = signals.sms;
  return Queue(receive, launch);
}

absl::StatusOr<RowSignals> Member::SignalsOf(const expertd_combine_args& args) const {
  return ReadSignals(args, terms_.layout.ranks, SmsOf(args.launch), max_sms_);
}

absl::Status Member::Tally(const expertd_tally_args& args) {
  EXPERTD_ASSIGN_OR_RETURN(const TallyJob job, MakeTallyJob(args, terms_.layout.ranks));
  return backend_->Tally(job, args.stream);
}

// This does not use the Quiet RPC, since each Launch has already waited. The RPC would also wait
// for the other lane, so two ranks with a thread on each lane could deadlock.
absl::Status Member::Quiet(Stream stream, int lane) {
  const Watcher::Pause pause(watcher_);
  EXPERTD_RETURN_IF_ERROR(backend_->Synchronize(stream));
  return Check(lane);
}

absl::Status Member::Check(int lane) {
  EXPERTD_RETURN_IF_ERROR(TakeFailure(lane));
  EXPERTD_RETURN_IF_ERROR(watcher_.TakeUntold(lane));
  return StatusOf(AbortOfRank());
}

absl::Status Member::TakeFailure(int lane) {
  std::optional<Failure> failure = failures_.Take(lane);
  if (!failure) return absl::OkStatus();
  failure = AllowForMask(*failure, memory_.board(), memory_.view().rank);
  const GroupNames names{
      .group = group_, .rank = memory_.view().rank, .describe_rank = [this](int rank) {
        return session_->DescribeRank(rank);
      }};
  const absl::Status status = FailureStatus(*failure, names);
  return WithFailure(failure->fault.breaks_group() ? WithDetail(status, memory_.board()) : status,
                     *failure, names.rank);
}

Abort Member::AbortOfRank() const {
  if (session_->interruption().raised()) return Abort::kCancelled;
  return static_cast<Abort>(LoadRelaxed(memory_.board().abort));
}

absl::Status Member::StatusOf(Abort abort) const {
  if (abort == Abort::kNone) return absl::OkStatus();
  const std::string who = absl::StrFormat("rank %d of group \"%s\"", memory_.view().rank, group_);
  if (abort == Abort::kCancelled) {
    return absl::CancelledError(
        who + " is cancelled: it is leaving or was interrupted, or its daemon has stopped");
  }
  if (abort == Abort::kMasked) {
    return WithDetail(
        absl::AbortedError(who + " is masked, and runs nothing until it has taken part in a reset"),
        memory_.board());
  }
  return absl::UnavailableError("the engine of " + who +
                                " has ended; the daemon's log says why. Reset the group or, if the "
                                "whole daemon is gone, leave and join again");
}

absl::Status Member::Reset(int64_t wait_ms, std::span<const int32_t> wanted) {
  const Watcher::Pause pause(watcher_);
  for (Lane& lane : lanes_) lane.Forget();
  const absl::MutexLock lock(&lifeline_.pause());
  // Remapping a window waits for the device. While a standby rank waits here, its other threads may
  // start kernels that wait for the ranks that admit it. So it maps what it can before the reset.
  if (std::exchange(stands_by_, false)) EXPERTD_RETURN_IF_ERROR(UpdateWindows());
  const auto reset = [&] { return session_->Reset(wait_ms, wanted); };
  EXPERTD_RETURN_IF_ERROR(route_ ? route_->AcrossReset(reset) : reset());
  if (absl::Status mapped = UpdateWindows(); !mapped.ok()) {
    // This rank could not reach all ranks of its node, so it masks itself.
    lifeline_.SetAbort(Abort::kMasked);
    session_->Mask(view().rank).IgnoreError();
    return mapped;
  }
  failures_.Clear();
  watcher_.TakeUntold(kAllLanes).IgnoreError();
  return absl::OkStatus();
}

int Member::Waiting() const { return static_cast<int>(LoadAcquire(memory_.board().waiting)); }

}  // namespace expertd::client
