#include "client/session.h"

#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "client/await_daemon.h"
#include "client/daemon_caller.h"
#include "proto/convert.h"

namespace expertd::client {
namespace {

using Kind = DaemonCaller::Kind;
using Stub = DaemonCaller::Stub;

// The daemon applies the group's timeout itself, and its error names the rank at fault. The limits
// here are only for a call that the daemon has lost, so they are well above that timeout.
constexpr absl::Duration kGrace = absl::Minutes(2);
constexpr absl::Duration kLeavePatience = absl::Seconds(30);
/// Bounds the wait for a stopped daemon, which accepts connections but does not answer.
constexpr absl::Duration kGreetingPatience = absl::Seconds(20);

absl::Duration Patience(int64_t timeout_ms) { return 2 * absl::Milliseconds(timeout_ms) + kGrace; }

absl::StatusOr<v1::JoinRequest> MakeJoinRequest(const Settings& settings, const Backend& backend) {
  const expertd_join_options& options = settings.options;
  v1::JoinRequest request;
  request.set_group(options.group);
  // Let Protobuf check for UTF-8 here, since the daemon could only call the request unreadable.
  if (!request.ParseFromString(request.SerializeAsString())) {
    return absl::InvalidArgumentError("the name in `group` is not UTF-8");
  }
  request.set_rendezvous(settings.rendezvous);
  request.set_transport(settings.transport);
  if (!request.ParseFromString(request.SerializeAsString())) {
    return absl::InvalidArgumentError("`rendezvous` or `transport` is not UTF-8");
  }
  request.set_rank(options.rank);
  request.set_ranks(options.ranks);
  request.set_backend(ToWireEnum<v1::Backend>(options.backend));
  if (options.backend == EXPERTD_BACKEND_CUDA) request.set_device(backend.device());
  request.set_time_sliced(backend.is_time_sliced());
  request.set_placement(static_cast<v1::Placement>(options.placement));
  request.set_entry(ToWireEnum<v1::Entry>(options.entry));
  request.set_sms(options.sms);
  request.set_slot_bytes(options.slot_bytes);
  request.set_heap_bytes(options.heap_bytes);
  request.set_policy(ToWireEnum<v1::Policy>(options.policy));
  request.set_pipe_bytes(options.pipe_bytes);
  request.set_pipe_depth(options.pipe_depth);
  request.set_high_throughput_only(options.high_throughput_only != 0);
  request.set_initial_ranks(options.initial_ranks);
  request.set_node_ranks(options.node_ranks);
  request.set_standby(options.standby != 0);
  request.set_timeout_ms(options.timeout_ms);
  request.set_regroup_ms(options.regroup_ms);
  request.set_park_after_us(options.park_after_us);
  request.set_first_sequence(options.first_sequence);
  request.set_fail_together(true);
  request.set_protocol_version(kProtocolVersion);
  return request;
}

v1::IpcHandle ToMessage(const IpcHandle& handle) {
  v1::IpcHandle message;
  message.set_handle(handle.handle.data(), handle.handle.size());
  message.set_offset(handle.offset);
  return message;
}

class GrpcSession final : public Session {
 public:
  explicit GrpcSession(const Settings& settings)
      : interruption_(settings.options.interrupt), daemon_(settings.socket, interruption_) {}

  absl::Status Open(const v1::JoinRequest& request, absl::Duration daemon_wait) {
    EXPERTD_RETURN_IF_ERROR(AwaitDaemon(daemon_.socket(), daemon_wait, interruption_));
    daemon_.set_timeout(daemon_wait);
    if (const absl::Status greeted = daemon_.Greet({.limit = kGreetingPatience}); !greeted.ok()) {
      return absl::IsDeadlineExceeded(greeted) ? absl::UnavailableError(greeted.message())
                                               : greeted;
    }
    // Without a timeout of the caller's, the daemon's own is not known yet.
    const absl::Duration patience =
        request.timeout_ms() == 0 ? absl::InfiniteDuration() : Patience(request.timeout_ms());
    EXPERTD_ASSIGN_OR_RETURN(const auto response,
                             daemon_.CallOnce(&Stub::AsyncJoin, request, {.limit = patience}));
    daemon_.set_timeout(absl::Milliseconds(response.timeout_ms()));
    secret_ = response.session();
    fd_token_ = response.fd_token();
    window_ids_.assign(response.window_ids().begin(), response.window_ids().end());
    patience_ = Patience(response.timeout_ms());
    terms_ = {.layout = FromProto(response.layout()),
              .placement = static_cast<expertd_placement>(response.placement()),
              .placement_reason = response.placement_reason(),
              .sms = response.sms(),
              .first_local_rank = response.first_local_rank(),
              .local_ranks = response.local_ranks(),
              .transport = response.transport(),
              .transport_reason = response.transport_reason(),
              .warning = response.warning()};
    NoteRanks(response);
    return absl::OkStatus();
  }

  const Terms& terms() const override { return terms_; }

  Interruption& interruption() override { return interruption_; }

  void WatchEngine(std::function<bool()> lives) override {
    daemon_.set_engine_lives(std::move(lives));
  }

  absl::StatusOr<NodeFiles> FetchFds() override { return Redeem(window_ids_, fd_token_); }

  absl::StatusOr<std::optional<NodeFiles>> FetchNewWindows(
      std::span<const uint64_t> mapped) override {
    v1::GetWindowsRequest request;
    request.set_session(secret_);
    request.mutable_window_ids()->Add(mapped.begin(), mapped.end());
    EXPERTD_ASSIGN_OR_RETURN(
        const auto response,
        daemon_.CallThroughRestarts(&Stub::AsyncGetWindows, request, {.limit = patience_}));
    if (response.fd_token().empty()) return std::nullopt;
    return Redeem({response.window_ids().begin(), response.window_ids().end()},
                  response.fd_token());
  }

  absl::Status Leave() override {
    const absl::MutexLock lock(&leaving_);
    if (std::exchange(left_, true)) return absl::OkStatus();
    v1::LeaveRequest request;
    request.set_session(secret_);
    const absl::Status status =
        daemon_.CallThroughRestarts(&Stub::AsyncLeave, request, {Kind::kLeave, kLeavePatience})
            .status();
    daemon_.HangUp();
    // The old supervisor may have removed the rank and ended before it could answer. Its successor
    // then does not know the session, and the rank has left all the same.
    return absl::IsUnauthenticated(status) ? absl::OkStatus() : status;
  }

  absl::Status Reset(int64_t wait_ms, std::span<const int32_t> wanted) override {
    v1::ResetRequest request;
    request.set_session(secret_);
    request.set_wait_ms(wait_ms);
    request.mutable_wanted()->Add(wanted.begin(), wanted.end());
    // The group's timeout may have been raised since the join, so this call has no limit.
    EXPERTD_ASSIGN_OR_RETURN(const auto response,
                             daemon_.CallThroughRestarts(&Stub::AsyncReset, request, {}));
    NoteRanks(response);
    return absl::OkStatus();
  }

  absl::Status Mask(int rank) override {
    v1::MaskRankRequest request;
    request.set_rank(rank);
    return Call(&Stub::AsyncMaskRank, request).status();
  }

  std::string DescribeRank(int rank) const override {
    const absl::MutexLock lock(&mutex_);
    return InRange(rank, std::ssize(ranks_)) ? ranks_[rank] : "";
  }

  absl::StatusOr<uint64_t> Allocate(uint64_t bytes) override {
    v1::AllocateRequest request;
    request.set_bytes(bytes);
    EXPERTD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::AsyncAllocate, request));
    return response.buffer().offset();
  }

  absl::Status Free(uint64_t offset) override {
    v1::FreeRequest request;
    request.mutable_buffer()->set_region(kHeapRegion);
    request.mutable_buffer()->set_offset(offset);
    return Call(&Stub::AsyncFree, request).status();
  }

  absl::StatusOr<uint32_t> RegisterIpc(const IpcHandle& handle, uint64_t bytes) override {
    v1::RegisterRequest request;
    *request.mutable_ipc() = ToMessage(handle);
    return Register(request, bytes);
  }

  absl::StatusOr<uint32_t> RegisterFd(int fd, uint64_t bytes) override {
    v1::RegisterRequest request;
    EXPERTD_ASSIGN_OR_RETURN(*request.mutable_fd_token(), Deposit({&fd, 1}));
    return Register(request, bytes);
  }

  absl::Status Unregister(uint32_t region) override {
    v1::UnregisterRequest request;
    request.set_region(region);
    return Call(&Stub::AsyncUnregister, request).status();
  }

  absl::Status ShareIpc(uint32_t region, const IpcHandle& handle, uint64_t bytes) override {
    v1::ShareRequest request;
    *request.mutable_ipc() = ToMessage(handle);
    return Share(request, region, bytes);
  }

  absl::Status ShareFds(uint32_t region, std::span<const int> fds, uint64_t bytes) override {
    v1::ShareRequest request;
    EXPERTD_ASSIGN_OR_RETURN(*request.mutable_fd_token(), Deposit(fds));
    return Share(request, region, bytes);
  }

  absl::StatusOr<bool> Unshare(std::span<const uint32_t> regions) override {
    v1::UnshareRequest request;
    request.mutable_regions()->Add(regions.begin(), regions.end());
    EXPERTD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::AsyncUnshare, request));
    return response.closed();
  }

  absl::Status Launch(const Command& command, int sms) override {
    v1::LaunchRequest request;
    *request.mutable_command() = ToProto(command);
    request.set_sms(sms);
    request.set_wait(true);
    request.set_keep_failure(true);
    return Call(&Stub::AsyncLaunch, request, Kind::kLaunch).status();
  }

 private:
  /// Makes a call in the membership's name.
  template <class Request, class Response>
  absl::StatusOr<Response> Call(DaemonCaller::Method<Request, Response> method, Request& request,
                                Kind kind = Kind::kUsual) {
    request.set_session(secret_);
    return daemon_.CallOnce(method, request, {kind, patience_});
  }

  absl::StatusOr<NodeFiles> Redeem(std::vector<uint64_t> window_ids, const std::string& token) {
    EXPERTD_ASSIGN_OR_RETURN(GroupFds fds,
                             FetchGroupFds(daemon_.socket(), token, daemon_.PatienceFromNow()));
    return NodeFiles{std::move(window_ids), std::move(fds)};
  }

  template <class Response>
  void NoteRanks(const Response& response) {
    const absl::MutexLock lock(&mutex_);
    ranks_.assign(response.worker_pids_size(), "");
    for (int rank = 0; rank < response.worker_pids_size(); ++rank) {
      std::string& words = ranks_[rank];
      if (rank < response.node_names_size()) words = "node " + response.node_names(rank);
      if (response.worker_pids(rank) == 0) continue;
      absl::StrAppendFormat(&words, "%spid %d", words.empty() ? "" : ", ",
                            response.worker_pids(rank));
    }
  }

  absl::StatusOr<uint32_t> Register(v1::RegisterRequest& request, uint64_t bytes) {
    request.set_bytes(bytes);
    EXPERTD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::AsyncRegister, request));
    return response.region();
  }

  absl::Status Share(v1::ShareRequest& request, uint32_t region, uint64_t bytes) {
    request.set_region(region);
    request.set_bytes(bytes);
    return Call(&Stub::AsyncShare, request).status();
  }

  /// Returns the token under which the daemon has the descriptors.
  absl::StatusOr<std::string> Deposit(std::span<const int> fds) {
    v1::CreateFdTokenRequest request;
    EXPERTD_ASSIGN_OR_RETURN(const auto token, Call(&Stub::AsyncCreateFdToken, request));
    EXPERTD_RETURN_IF_ERROR(
        DepositFds(daemon_.socket(), token.fd_token(), fds, daemon_.PatienceFromNow()));
    return token.fd_token();
  }

  Interruption interruption_;
  DaemonCaller daemon_;
  std::string secret_;
  std::string fd_token_;
  std::vector<uint64_t> window_ids_;
  absl::Duration patience_;
  Terms terms_{};
  absl::Mutex leaving_;
  bool left_ ABSL_GUARDED_BY(leaving_) = false;
  mutable absl::Mutex mutex_;
  std::vector<std::string> ranks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Session>> Session::Join(const Settings& settings,
                                                       const Backend& backend) {
  EXPERTD_ASSIGN_OR_RETURN(const auto request, MakeJoinRequest(settings, backend));
  auto session = std::make_unique<GrpcSession>(settings);
  EXPERTD_RETURN_IF_ERROR(session->Open(request, settings.daemon_wait));
  return session;
}

}  // namespace expertd::client
