#include "daemon/supervisor/engines/member.h"

#include "absl/strings/str_format.h"
#include "kernels/host/detail.h"
#include "kernels/host/failures.h"

namespace expertd {

void Member::Introduce(std::vector<std::string> ranks) {
  const absl::MutexLock lock(&mutex_);
  ranks_ = std::move(ranks);
}

void Member::Save() {
  saved_.clear_buffers();
  saved_.clear_regions();
  for (const auto& [offset, bytes] : heap_.buffers()) {
    saved_.add_buffers(offset);
    saved_.add_buffers(bytes);
  }
  for (const auto& [number, registered] : registered_) {
    wire::Region& region = *saved_.add_regions();
    region.set_number(number);
    *region.mutable_memory() = registered.memory;
  }
  ledger_.Write(saved_);
}

absl::StatusOr<uint64_t> Member::Allocate(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t offset, heap_.Allocate(bytes));
  Save();
  return offset;
}

absl::Status Member::Free(const v1::BufferRef& buffer) {
  if (buffer.region() != kHeapRegion) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "`buffer` is in region %d, but the heap is region %d", buffer.region(), kHeapRegion));
  }
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(heap_.Free(buffer.offset()));
  Save();
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> Member::Register(const v1::RegisterRequest& request) {
  Registered memory{request};
  if (request.memory_case() == v1::RegisterRequest::kFdToken) {
    EXPERTD_ASSIGN_OR_RETURN(Fd file, fd_tokens_.Take(request.fd_token()));
    memory.file = std::make_shared<Fd>(std::move(file));
  } else if (!request.has_ipc()) {
    return absl::InvalidArgumentError("Register needs `ipc` or `fd_token`");
  }
  if (request.bytes() == 0 || request.bytes() > kMaxOffset) {
    return absl::InvalidArgumentError(
        absl::StrFormat("`bytes` is %d, but must be from 1 to %d", request.bytes(), kMaxOffset));
  }
  const absl::MutexLock revival(&revival_);
  EXPERTD_ASSIGN_OR_RETURN(const uint32_t region, AddRegion(memory, 0));
  const absl::MutexLock lock(&mutex_);
  registered_[region] = std::move(memory);
  Save();
  return region;
}

absl::StatusOr<uint32_t> Member::AddRegion(const Registered& memory, uint32_t number) {
  wire::Request call;
  *call.mutable_add_region()->mutable_memory() = memory.memory;
  call.mutable_add_region()->set_number(number);
  std::vector<int> fds;
  if (memory.file != nullptr) fds.push_back(memory.file->get());
  EXPERTD_ASSIGN_OR_RETURN(const auto answer, engine()->client.Call(std::move(call), fds));
  return answer.reply.region();
}

absl::Status Member::Unregister(uint32_t region) {
  wire::Request call;
  call.set_remove_region(region);
  const absl::MutexLock revival(&revival_);
  const absl::Status status = engine()->client.Call(std::move(call)).status();
  // The worker may free the memory even so, and a later engine must not open it.
  const absl::MutexLock lock(&mutex_);
  registered_.erase(region);
  Save();
  return status;
}

absl::StatusOr<wire::Reply> Member::Launch(const v1::LaunchRequest& request) {
  wire::Request call;
  *call.mutable_launch() = request;
  EXPERTD_ASSIGN_OR_RETURN(auto answer, engine()->client.Call(std::move(call)));
  return std::move(answer.reply);
}

absl::Status Member::Quiet() {
  wire::Request call;
  call.mutable_quiet();
  return engine()->client.Call(std::move(call)).status();
}

std::optional<v1::Failure> Member::TakeFailure() {
  const std::optional<Failure> failure = expertd::TakeFailure(page_.board());
  if (!failure) return std::nullopt;
  return ToMessage(AllowForMask(*failure, page_.board(), rank()));
}

v1::Failure Member::ToMessage(const Failure& failure) const {
  const auto describe_rank = [this](int rank) {
    const absl::MutexLock lock(&mutex_);
    return InRange(rank, std::ssize(ranks_)) ? ranks_[rank] : "";
  };
  absl::Status status =
      FailureStatus(failure, {plan_.request.group(), plan_.rank(), describe_rank});
  if (failure.fault.breaks_group()) status = WithDetail(status, page_.board());
  v1::Failure message;
  message.set_code(static_cast<int32_t>(status.code()));
  message.set_message(std::string(status.message()));
  message.set_operation(static_cast<v1::Operation>(failure.op));
  message.set_lane(failure.lane);
  message.set_sequence(failure.sequence);
  message.set_rank(failure.fault.rank < 0 ? plan_.rank() : failure.fault.rank);
  return message;
}

void Member::Describe(v1::RankStatus& status) const {
  status.set_worker_pid(connection_->peer.pid);
  status.set_worker_uid(connection_->peer.uid);
  status.set_engine_pid(engine_exited() ? 0 : engine_pid());
  status.set_entry(plan_.request.entry());
  status.set_timeout_ms(absl::ToInt64Milliseconds(page_.timeout()));
  if (const std::optional<Failure> failure = LastFailure(page_.board())) {
    *status.mutable_last_failure() = ToMessage(AllowForMask(*failure, page_.board(), rank()));
  }
  const absl::MutexLock lock(&mutex_);
  status.set_placement(settled_.request.placement());
  status.set_placement_reason(settled_.placement_reason);
  status.set_device(saved_.opened().device());
  status.set_device_name(saved_.opened().device_name());
  status.set_sms(saved_.opened().sms());
  status.set_link(saved_.link());
  status.set_heap_used_bytes(heap_.used_bytes());
  status.set_registered_buffers(registered_.size());
  for (const auto& [region, registered] : registered_) {
    status.set_registered_bytes(status.registered_bytes() + registered.memory.bytes());
  }
}

}  // namespace expertd
