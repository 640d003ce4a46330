#include "daemon/supervisor/member.h"

#include <sys/socket.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/supervisor/secret.h"
#include "kernels/host/failures.h"
#include "kernels/protocol/atomics.h"
#include "proto/convert.h"

namespace expertd {
namespace {

/// For a device that hangs. The join's own timeout is for peers, and may be far shorter than it
/// takes to create a CUDA context.
constexpr absl::Duration kStartLimit = absl::Minutes(2);

v1::LaneStatus DescribeLane(const Board::Lane& lane, int ranks) {
  v1::LaneStatus status;
  const uint64_t posted = LoadRelaxed(lane.posted);
  status.set_operation(static_cast<v1::Operation>(ProgressOp(posted)));
  status.set_sequence(ProgressSequence(posted));
  const auto awaited = static_cast<int64_t>(LoadRelaxed(lane.waiting_for) - 1);
  if (InRange(awaited, ranks)) status.set_waiting_for(static_cast<int32_t>(awaited));
  return status;
}

}  // namespace

struct Member::Parts {
  JoinPlan plan;
  std::string session;
  std::shared_ptr<const Connection> connection;
  Fd board_file;
  BoardPage page;
  pid_t engine_pid;
  Fd link;
};

absl::StatusOr<std::shared_ptr<Member>> Member::Create(JoinPlan plan,
                                                       std::shared_ptr<const Connection> connection,
                                                       Children& children,
                                                       Children::OnExit on_engine_exit) {
  EXPERTD_ASSIGN_OR_RETURN(std::string session, NewSecret());
  EXPERTD_ASSIGN_OR_RETURN(Fd board_file, BoardPage::CreateFile());
  EXPERTD_ASSIGN_OR_RETURN(BoardPage page, BoardPage::Map(board_file.get()));
  StoreRelease(page.board().timeout_ns, absl::ToInt64Nanoseconds(plan.timeout()));

  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a socket for an engine");
  }
  Fd ours(ends[0]);
  const Fd theirs(ends[1]);

  EXPERTD_ASSIGN_OR_RETURN(const pid_t pid,
                           children.Spawn(theirs.get(), std::move(on_engine_exit)));
  return std::shared_ptr<Member>(
      new Member({std::move(plan), std::move(session), std::move(connection), std::move(board_file),
                  std::move(page), pid, std::move(ours)},
                 children));
}

Member::Member(Parts parts, Children& children)
    : plan_(std::move(parts.plan)),
      name_(absl::StrCat("rank ", plan_.rank(), " of group ", Quoted(plan_.request.group()))),
      session_(std::move(parts.session)),
      connection_(std::move(parts.connection)),
      board_file_(std::make_shared<Fd>(std::move(parts.board_file))),
      page_(std::move(parts.page)),
      children_(children),
      engine_pid_(parts.engine_pid),
      engine_(std::move(parts.link), "the engine of " + name_),
      heap_(plan_.layout.heap_bytes) {}

absl::StatusOr<Fd> Member::OpenWindow() {
  wire::Request request;
  *request.mutable_open()->mutable_join() = plan_.request;
  *request.mutable_open()->mutable_layout() = ToProto(plan_.layout);
  const int board = board_file_->get();
  EXPERTD_ASSIGN_OR_RETURN(auto answer, engine_.Call(std::move(request), {&board, 1}, kStartLimit));
  if (answer.fds.size() != 1) return absl::InternalError("the engine sent no window");
  const absl::MutexLock lock(&mutex_);
  device_ = answer.reply.opened();
  return std::move(answer.fds[0]);
}

absl::StatusOr<v1::JoinResponse> Member::Enter(const Roster& roster) {
  wire::Request request;
  request.mutable_map();
  EXPERTD_RETURN_IF_ERROR(
      engine_.Call(std::move(request), Numbers(roster.windows), kStartLimit).status());

  v1::JoinResponse response;
  if (plan_.request.protocol_version() != 0) {
    SharedFds fds = roster.windows;
    fds.push_back(board_file_);
    EXPERTD_ASSIGN_OR_RETURN(*response.mutable_fd_token(), fd_tokens_.Offer(std::move(fds)));
  }
  response.set_session(session_);
  *response.mutable_layout() = ToProto(plan_.layout);
  response.set_placement(plan_.request.placement());
  response.set_placement_reason(plan_.placement_reason);
  response.set_timeout_ms(plan_.request.timeout_ms());
  response.mutable_worker_pids()->Add(roster.worker_pids.begin(), roster.worker_pids.end());
  const absl::MutexLock lock(&mutex_);
  response.set_sms(device_.sms());
  worker_pids_ = roster.worker_pids;
  return response;
}

void Member::Dismiss() {
  page_.SetAbort(Abort::kCancelled);
  engine_.Close();
  if (!engine_exited()) children_.Dismiss(engine_pid_);
  fd_tokens_.Clear();
}

void Member::OnEngineExit() {
  page_.SetAbort(Abort::kEngineLost);
  engine_exited_.Notify();
}

absl::StatusOr<uint64_t> Member::Allocate(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  return heap_.Allocate(bytes);
}

absl::Status Member::Free(const v1::BufferRef& buffer) {
  if (buffer.region() != kHeapRegion) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "`buffer` is in region %d, but the heap is region %d", buffer.region(), kHeapRegion));
  }
  const absl::MutexLock lock(&mutex_);
  return heap_.Free(buffer.offset());
}

absl::StatusOr<uint32_t> Member::Register(const v1::RegisterRequest& request) {
  Fd file;
  std::vector<int> fds;
  if (request.memory_case() == v1::RegisterRequest::kFdToken) {
    EXPERTD_ASSIGN_OR_RETURN(file, fd_tokens_.Take(request.fd_token()));
    fds.push_back(file.get());
  } else if (!request.has_ipc()) {
    return absl::InvalidArgumentError("Register needs `ipc` or `fd_token`");
  }
  if (request.bytes() == 0 || request.bytes() > kMaxOffset) {
    return absl::InvalidArgumentError(
        absl::StrFormat("`bytes` is %d, but must be from 1 to %d", request.bytes(), kMaxOffset));
  }
  wire::Request call;
  *call.mutable_add_region() = request;
  EXPERTD_ASSIGN_OR_RETURN(const auto answer, engine_.Call(std::move(call), fds));
  const absl::MutexLock lock(&mutex_);
  registered_[answer.reply.region()] = request.bytes();
  return answer.reply.region();
}

absl::Status Member::Unregister(uint32_t region) {
  wire::Request call;
  call.set_remove_region(region);
  EXPERTD_RETURN_IF_ERROR(engine_.Call(std::move(call)).status());
  const absl::MutexLock lock(&mutex_);
  registered_.erase(region);
  return absl::OkStatus();
}

absl::StatusOr<wire::Reply> Member::Launch(const v1::LaunchRequest& request) {
  wire::Request call;
  *call.mutable_launch() = request;
  EXPERTD_ASSIGN_OR_RETURN(auto answer, engine_.Call(std::move(call)));
  return std::move(answer.reply);
}

absl::Status Member::Quiet() {
  wire::Request call;
  call.mutable_quiet();
  return engine_.Call(std::move(call)).status();
}

std::optional<v1::Failure> Member::TakeFailure() {
  const std::optional<Failure> failure = expertd::TakeFailure(page_.board());
  if (!failure) return std::nullopt;
  return ToMessage(*failure);
}

v1::Failure Member::ToMessage(const Failure& failure) const {
  const auto describe_rank = [this](int rank) {
    const absl::MutexLock lock(&mutex_);
    return InRange(rank, std::ssize(worker_pids_)) ? absl::StrCat("pid ", worker_pids_[rank])
                                                   : "pid unknown";
  };
  const absl::Status status =
      FailureStatus(failure, {plan_.request.group(), plan_.rank(), describe_rank});
  v1::Failure message;
  message.set_code(static_cast<int32_t>(status.code()));
  message.set_message(std::string(status.message()));
  message.set_operation(static_cast<v1::Operation>(failure.op));
  message.set_lane(failure.lane);
  message.set_sequence(failure.sequence);
  message.set_rank(failure.fault.rank < 0 ? plan_.rank() : failure.fault.rank);
  return message;
}

v1::RankStatus Member::Describe() const {
  v1::RankStatus status;
  status.set_rank(plan_.rank());
  status.set_worker_pid(connection_->peer.pid);
  status.set_worker_uid(connection_->peer.uid);
  status.set_engine_pid(engine_exited() ? 0 : engine_pid_);
  status.set_placement(plan_.request.placement());
  status.set_placement_reason(plan_.placement_reason);
  status.set_entry(plan_.request.entry());
  status.set_timeout_ms(plan_.request.timeout_ms());
  for (const Board::Lane& lane : page_.board().lanes) {
    *status.add_lanes() = DescribeLane(lane, plan_.layout.ranks);
  }
  if (const std::optional<Failure> failure = LastFailure(page_.board())) {
    *status.mutable_last_failure() = ToMessage(*failure);
  }
  const absl::MutexLock lock(&mutex_);
  status.set_device(device_.device());
  status.set_device_name(device_.device_name());
  status.set_sms(device_.sms());
  status.set_heap_used_bytes(heap_.used_bytes());
  status.set_registered_buffers(registered_.size());
  for (const auto& [region, bytes] : registered_) {
    status.set_registered_bytes(status.registered_bytes() + bytes);
  }
  return status;
}

}  // namespace expertd
