#include "daemon/supervisor/engines/member.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "daemon/common/log.h"
#include "daemon/common/process.h"
#include "daemon/common/secret.h"
#include "daemon/supervisor/machines/names.h"
#include "kernels/host/detail.h"
#include "kernels/host/failures.h"
#include "proto/convert.h"
#include "proto/lifeline.h"

namespace expertd {
namespace {

/// Bounds the wait for a device that hangs. The join's own timeout is for peers, and may be far
/// shorter than it takes to create a CUDA context.
constexpr absl::Duration kStartLimit = absl::Minutes(2);
constexpr absl::Duration kAdoptLimit = absl::Seconds(2);

wire::Open OpenRequest(const JoinPlan& plan, const EngineHost& host) {
  wire::Open open;
  *open.mutable_join() = plan.asked;
  const auto& options = host.settings.transport_options;
  open.mutable_transport_options()->insert(options.begin(), options.end());
  open.set_host(host.address);
  open.set_adopt_within_ms(absl::ToInt64Milliseconds(host.settings.adopt_within));
  open.set_probe(!plan.asked.rendezvous().empty());
  return open;
}

// Revive() repeats the next three requests. `engine` is the EngineHandle at the join, and in
// Revive() the EngineClient of the new process.

absl::StatusOr<Fd> SettleEngine(auto& engine, const wire::Settle& terms) {
  wire::Request request;
  *request.mutable_settle() = terms;
  EXPERTD_ASSIGN_OR_RETURN(auto answer, engine.Call(std::move(request), {}, kStartLimit));
  return answer.fds.empty() ? Fd() : std::move(answer.fds[0]);
}

absl::Status MapWindows(auto& engine, const NodeFiles& files) {
  wire::Request request;
  request.mutable_map()->mutable_ids()->Add(files.windows.ids.begin(), files.windows.ids.end());
  std::vector<int> fds = Numbers(files.windows.files);
  fds.insert(fds.begin(), files.checkpoint_file);
  return engine.Call(std::move(request), fds, kStartLimit).status();
}

/// Returns the region's number, which the engine chooses if `number` is 0.
absl::StatusOr<uint32_t> OpenRegion(auto& engine, const RankMemory::Region& region, uint32_t number,
                                    absl::Duration limit) {
  wire::Request request;
  *request.mutable_add_region()->mutable_memory() = region.memory;
  request.mutable_add_region()->set_number(number);
  std::vector<int> fds;
  if (region.file != nullptr) fds.push_back(region.file->get());
  EXPERTD_ASSIGN_OR_RETURN(const auto answer, engine.Call(std::move(request), fds, limit));
  return answer.reply.region();
}

absl::Status CheckRegionBytes(uint64_t bytes) {
  if (bytes != 0 && bytes <= kMaxOffset) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("`bytes` is %d, but must be from 1 to %d", bytes, kMaxOffset));
}

/// The regions of an adopted engine, with descriptors fetched from the engine, their only holder.
RankMemory::Regions BorrowRegions(EngineClient& engine, const wire::SavedMember& saved) {
  RankMemory::Regions regions;
  for (const wire::Region& region : saved.regions()) {
    RankMemory::Region& kept = regions[region.number()] = {region.memory()};
    wire::Request request;
    request.set_lend_region(region.number());
    if (auto lent = engine.Call(request, {}, kAdoptLimit); lent.ok() && !lent->fds.empty()) {
      kept.file = std::make_shared<Fd>(std::move(lent->fds[0]));
    }
  }
  return regions;
}

}  // namespace

struct Member::Parts {
  JoinPlan plan;
  std::string session;
  std::shared_ptr<const Connection> connection;
  Fd board_file;
  BoardPage page;
  std::unique_ptr<Checkpoint> checkpoint;
  wire::SavedMember terms;
};

Member::Member(Parts parts, const EngineHost& host)
    : host_(host),
      plan_(std::move(parts.plan)),
      name_(RankOfGroup(plan_.rank(), plan_.request.group())),
      session_(std::move(parts.session)),
      connection_(std::move(parts.connection)),
      adopted_(!parts.terms.session().empty()),
      worker_(OpenProcess(connection_->peer.pid)),
      board_file_(std::make_shared<Fd>(std::move(parts.board_file))),
      page_(std::move(parts.page)),
      maps_(adopted_ && plan_.request.protocol_version() != 0),
      checkpoint_(std::move(parts.checkpoint)),
      memory_(*checkpoint_),
      engine_("the engine of " + name_, host.children, host.adoption_sockets,
              host.settings.adopt_within > absl::ZeroDuration()),
      terms_(std::move(parts.terms)),
      settled_(plan_) {}

absl::StatusOr<std::shared_ptr<Member>> Member::Create(JoinPlan plan,
                                                       std::shared_ptr<const Connection> connection,
                                                       const EngineHost& host) {
  EXPERTD_ASSIGN_OR_RETURN(std::string session, NewSecret());
  EXPERTD_ASSIGN_OR_RETURN(Fd board_file, BoardPage::CreateFile());
  EXPERTD_ASSIGN_OR_RETURN(BoardPage page, BoardPage::Map(board_file.get()));
  EXPERTD_ASSIGN_OR_RETURN(CheckpointFile checkpoint_file, CheckpointFile::Create());
  page.SetTimeout(plan.timeout());
  wire::SavedMember terms;
  terms.set_protocol_version(kProtocolVersion);
  *terms.mutable_open() = OpenRequest(plan, host);
  terms.set_pid(connection->peer.pid);
  terms.set_uid(connection->peer.uid);
  return std::shared_ptr<Member>(new Member(
      {std::move(plan), std::move(session), std::move(connection), std::move(board_file),
       std::move(page), std::make_unique<Checkpoint>(std::move(checkpoint_file)), std::move(terms)},
      host));
}

absl::StatusOr<Member::Adopted> Member::Adopt(AdoptionSockets::AdoptionSocket adoption_socket,
                                              const EngineHost& host) {
  const auto client = std::make_shared<EngineClient>(std::move(adoption_socket.socket),
                                                     "the engine of an adopted rank");
  wire::Request request;
  request.mutable_adopt();
  EXPERTD_ASSIGN_OR_RETURN(auto answer, client->Call(request, {}, kAdoptLimit));
  std::vector<Fd>& fds = answer.fds;
  if (fds.size() < 4) return absl::InternalError("an engine has sent too few descriptors");
  const pid_t pid = answer.reply.pid();
  auto checkpoint = std::make_unique<Checkpoint>(CheckpointFile(std::move(fds[1])));
  wire::SavedMember saved = checkpoint->Read().value_or(wire::SavedMember());
  if (saved.session().empty()) {
    client->Close();
    host.adoption_sockets.Remove(adoption_socket.name);
    // The callback keeps the link open until the engine ends, or it would await another supervisor.
    EXPERTD_RETURN_IF_ERROR(host.children.Adopt(pid, [client](pid_t, const std::string&) {}));
    host.children.Dismiss(pid);
    return absl::NotFoundError("an engine had no member");
  }
  if (saved.protocol_version() != kProtocolVersion) {
    return absl::FailedPreconditionError(
        absl::StrFormat("engine %d has protocol version %d, and this supervisor has version %d",
                        pid, saved.protocol_version(), kProtocolVersion));
  }

  EXPERTD_ASSIGN_OR_RETURN(JoinPlan plan, SettleJoin(saved.open().join()));
  EXPERTD_ASSIGN_OR_RETURN(BoardPage page, BoardPage::Map(fds[0].get()));
  Heap::Ranges buffers = BuffersOf(saved);
  RankMemory::Regions regions = BorrowRegions(*client, saved);
  saved.clear_buffers();
  saved.clear_regions();
  const std::shared_ptr<Member> member(
      new Member({std::move(plan), saved.session(),
                  std::make_shared<Connection>(ucred{.pid = saved.pid(), .uid = saved.uid()}),
                  std::move(fds[0]), std::move(page), std::move(checkpoint), saved},
                 host));
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan settled, member->TakeTerms(saved.settle()));
  member->memory_.Open(settled.layout.heap_bytes, std::move(buffers), std::move(regions));
  EXPERTD_RETURN_IF_ERROR(
      member->engine_.Adopt(client, pid, adoption_socket.name, member->ExitHandler()));
  const auto& starts = saved.settle().node_starts();
  const auto& ids = answer.reply.windows().ids();
  NodeWindows windows{{ids.begin(), ids.end()}};
  for (Fd& file : std::span(fds).subspan(3))
    windows.files.push_back(std::make_shared<Fd>(std::move(file)));
  return Adopted{member, CheckpointFile(std::move(fds[2])), std::move(windows),
                 *std::prev(std::ranges::upper_bound(starts, member->rank()))};
}

Children::OnExit Member::ExitHandler() {
  return [self = shared_from_this()](pid_t pid, const std::string& how) {
    self->page_.SetAbort(Abort::kEngineLost);
    self->host_.on_exit(*self, pid, how);
  };
}

wire::SavedMember Member::terms() const {
  const absl::MutexLock lock(&mutex_);
  return terms_;
}

absl::StatusOr<wire::Opened> Member::Open() {
  EXPERTD_RETURN_IF_ERROR(
      engine_.Start(ExitHandler(), [this](EngineClient& client, Fd adoption_socket) {
        return OpenDevice(client, std::move(adoption_socket));
      }));
  return terms().opened();
}

absl::Status Member::OpenDevice(EngineClient& client, Fd adoption_socket) {
  wire::Request request;
  *request.mutable_open() = terms().open();
  std::vector<int> fds = {board_file_->get(), checkpoint_->fd()};
  if (adoption_socket.valid()) fds.push_back(adoption_socket.get());
  EXPERTD_ASSIGN_OR_RETURN(const auto answer, client.Call(std::move(request), fds, kStartLimit));
  const absl::MutexLock lock(&mutex_);
  // A replacement engine need not probe: it takes the same device, and the transport is chosen.
  terms_.mutable_open()->set_probe(false);
  *terms_.mutable_opened() = answer.reply.opened();
  return absl::OkStatus();
}

absl::StatusOr<JoinPlan> Member::TakeTerms(const wire::Settle& terms) {
  EXPERTD_ASSIGN_OR_RETURN(JoinPlan plan,
                           SettleJoin(plan_.asked, terms.layout().nodes(), terms.transport()));
  const absl::MutexLock lock(&mutex_);
  settled_ = plan;
  *terms_.mutable_settle() = terms;
  terms_.mutable_settle()->set_create(false);
  terms_.mutable_settle()->set_serves(plan.request.placement() == v1::PLACEMENT_DAEMON);
  return plan;
}

absl::StatusOr<Fd> Member::Settle(const wire::Settle& terms) {
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan plan, TakeTerms(terms));
  const auto next_node = std::ranges::upper_bound(terms.node_starts(), rank());
  if (next_node == terms.node_starts().begin() || next_node == terms.node_starts().end()) {
    return absl::InternalError(name_ + " lies on none of its group's nodes");
  }
  EXPERTD_RETURN_IF_ERROR(CheckWindowsFit(plan, *next_node - *std::prev(next_node)));
  memory_.Open(plan.layout.heap_bytes);
  wire::Settle own = this->terms().settle();
  own.set_create(terms.create());
  return SettleEngine(engine_, own);
}

absl::Status Member::Map(const NodeFiles& files) { return MapWindows(engine_, files); }

absl::StatusOr<std::string> Member::Prepare(const v1::Epoch& epoch, absl::Duration limit) {
  wire::Request request;
  *request.mutable_prepare()->mutable_epoch() = epoch;
  EXPERTD_ASSIGN_OR_RETURN(auto answer, engine_.Call(std::move(request), {}, limit));
  return std::move(*answer.reply.mutable_endpoint_address());
}

absl::Status Member::Connect(std::vector<std::string> endpoint_addresses, absl::Duration limit) {
  wire::Request request;
  wire::Connect& connect = *request.mutable_connect();
  for (std::string& endpoint_address : endpoint_addresses)
    connect.add_endpoint_addresses(std::move(endpoint_address));
  // Let the transport time out first, since its error says more than "the engine is late".
  connect.set_patience_ms(absl::ToInt64Milliseconds(limit / 2));
  EXPERTD_ASSIGN_OR_RETURN(const auto answer, engine_.Call(std::move(request), {}, limit));
  const absl::MutexLock lock(&mutex_);
  if (terms_.link() == answer.reply.link()) return absl::OkStatus();
  terms_.set_link(answer.reply.link());
  return checkpoint_->SetTerms(terms_);
}

absl::StatusOr<std::string> Member::Offer(const NodeWindows& windows) {
  if (plan_.request.protocol_version() == 0) return std::string();
  SharedFds fds = windows.files;
  fds.push_back(board_file_);
  maps_ = true;
  return fd_tokens_.Offer(std::move(fds));
}

absl::Status Member::Enter(const NodeWindows& windows, v1::JoinResponse& response) {
  EXPERTD_ASSIGN_OR_RETURN(*response.mutable_fd_token(), Offer(windows));
  response.mutable_window_ids()->Add(windows.ids.begin(), windows.ids.end());
  response.set_session(session_);
  response.set_timeout_ms(absl::ToInt64Milliseconds(page_.timeout()));
  const absl::MutexLock lock(&mutex_);
  *response.mutable_layout() = ToProto(settled_.layout);
  response.set_placement(settled_.request.placement());
  response.set_placement_reason(settled_.placement_reason);
  response.set_sms(terms_.opened().sms());
  response.set_warning(WarningOfPlacement(settled_, terms_.opened().time_sliced()));
  if (!response.warning().empty()) {
    Log(LogLevel::kWarning, response.warning(),
        {{"group", plan_.request.group()}, {"rank", rank()}, {"event", "no_mps"}});
  }
  if (!cancelled_) terms_.set_session(session_);
  return checkpoint_->SetTerms(terms_);
}

absl::Status Member::Quiesce(absl::Duration limit) {
  wire::Request request;
  request.mutable_quiesce();
  return engine_.Call(std::move(request), {}, limit).status();
}

absl::StatusOr<bool> Member::Revive(const NodeFiles& files) {
  const wire::SavedMember saved = terms();
  if (!saved.has_settle()) {
    return absl::FailedPreconditionError(name_ + " has no place in a group yet");
  }
  return engine_.Replace(ExitHandler(), [&](EngineClient& client, Fd adoption_socket) {
    EXPERTD_RETURN_IF_ERROR(OpenDevice(client, std::move(adoption_socket)));
    EXPERTD_RETURN_IF_ERROR(SettleEngine(client, saved.settle()).status());
    EXPERTD_RETURN_IF_ERROR(MapWindows(client, files));
    for (const auto& [number, region] : memory_.regions()) {
      EXPERTD_RETURN_IF_ERROR(OpenRegion(client, region, number, kStartLimit).status());
    }
    return absl::OkStatus();
  });
}

void Member::Introduce(std::vector<std::string> ranks) {
  const absl::MutexLock lock(&mutex_);
  ranks_ = std::move(ranks);
}

void Member::Cancel(bool by_worker) {
  cancelled_ = true;
  left_ = by_worker;
  page_.SetAbort(Abort::kCancelled);
  fd_tokens_.Clear();
  // The successor of a daemon that is stopping must not wait for this engine.
  engine_.Retire();
  const absl::MutexLock lock(&mutex_);
  terms_.clear_session();
  // An error is already logged, and harmless: with no adoption socket, no successor reads the file.
  checkpoint_->SetTerms(terms_).IgnoreError();
}

bool Member::HoldsLifeline() const { return IsHeld(board_file_->get(), Lifeline::kWorker); }

bool Member::WorkerLives() const {
  if (connection_->peer.pid != 0) return !HasEnded(worker_);
  return !maps_ || HoldsLifeline();
}

bool Member::WorkerHasDied() {
  if (adopted_ || worker_.valid()) return !WorkerLives();
  // A worker takes its lifeline some time after the join, and a raw gRPC client never does.
  const bool holds = HoldsLifeline();
  held_lifeline_ = held_lifeline_ || holds;
  return held_lifeline_ && !holds;
}

bool Member::Departing() const { return cancelled_ || connection_->closed || !WorkerLives(); }

bool Member::CannotWriteWindows() const {
  return engine_exited() && !(maps_ && (left_ ? HoldsLifeline() : WorkerLives()));
}

absl::Status Member::Free(const v1::BufferRef& buffer) {
  if (buffer.region() != kHeapRegion) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "`buffer` is in region %d, but the heap is region %d", buffer.region(), kHeapRegion));
  }
  return memory_.Free(buffer.offset());
}

absl::StatusOr<uint32_t> Member::Register(const v1::RegisterRequest& request) {
  RankMemory::Region region{request};
  if (request.memory_case() == v1::RegisterRequest::kFdToken) {
    EXPERTD_ASSIGN_OR_RETURN(std::vector<Fd> files, fd_tokens_.Take(request.fd_token()));
    if (files.size() != 1) {
      return absl::InvalidArgumentError(
          absl::StrFormat("Register takes one descriptor, and %d came", files.size()));
    }
    region.file = std::make_shared<Fd>(std::move(files[0]));
  } else if (!request.has_ipc()) {
    return absl::InvalidArgumentError("Register needs `ipc` or `fd_token`");
  }
  EXPERTD_RETURN_IF_ERROR(CheckRegionBytes(request.bytes()));
  uint32_t number = 0;
  EXPERTD_RETURN_IF_ERROR(engine_.BetweenReplacements([&]() -> absl::Status {
    EXPERTD_ASSIGN_OR_RETURN(number, OpenRegion(engine_, region, 0, absl::InfiniteDuration()));
    absl::Status status = memory_.AddRegion(number, std::move(region));
    if (!status.ok()) CloseRegion(number).IgnoreError();
    return status;
  }));
  return number;
}

absl::Status Member::Unregister(uint32_t region) {
  return engine_.BetweenReplacements([&] {
    // Remove the record first. The worker may free the memory even if this call fails or the
    // supervisor dies, and then no later engine may open it.
    EXPERTD_RETURN_IF_ERROR(memory_.RemoveRegion(region));
    return CloseRegion(region);
  });
}

absl::Status Member::CloseRegion(uint32_t number) {
  wire::Request request;
  request.set_remove_region(number);
  return engine_.Call(std::move(request)).status();
}

absl::Status Member::Share(const v1::ShareRequest& request) {
  std::vector<Fd> files;
  if (request.memory_case() == v1::ShareRequest::kFdToken) {
    EXPERTD_ASSIGN_OR_RETURN(files, fd_tokens_.Take(request.fd_token()));
  }
  EXPERTD_RETURN_IF_ERROR(CheckRegionBytes(request.bytes()));
  wire::Request call;
  *call.mutable_share() = request;
  return engine_.Call(std::move(call), Numbers(files)).status();
}

absl::StatusOr<bool> Member::Unshare(const v1::UnshareRequest& request) {
  wire::Request call;
  *call.mutable_unshare() = request;
  EXPERTD_ASSIGN_OR_RETURN(const auto answer, engine_.Call(std::move(call)));
  return answer.reply.closed();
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
  memory_.Describe(status);
  const absl::MutexLock lock(&mutex_);
  status.set_placement(settled_.request.placement());
  status.set_placement_reason(settled_.placement_reason);
  status.set_device(terms_.opened().device());
  status.set_device_name(terms_.opened().device_name());
  status.set_sms(terms_.opened().sms());
  status.set_link(terms_.link());
}

}  // namespace expertd
