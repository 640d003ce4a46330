#include "client/session.h"

#include <grpcpp/client_context.h>

#include <atomic>
#include <chrono>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "client/await_daemon.h"
#include "expertd/v1/worker.grpc.pb.h"
#include "proto/call_watch.h"
#include "proto/channel.h"
#include "proto/convert.h"

namespace expertd::client {
namespace {

using Clock = std::chrono::steady_clock;
using Stub = v1::WorkerService::Stub;

// The daemon applies the group's timeout itself, and its error names the rank at fault. Deadlines
// here are only for a daemon that has stopped answering, so they lie well behind that timeout.
constexpr absl::Duration kGrace = absl::Minutes(2);
constexpr absl::Duration kLeavePatience = absl::Seconds(30);
/// For a daemon that takes connections and does not serve them, as one that is stopped does.
constexpr absl::Duration kGreetingPatience = absl::Seconds(20);
constexpr absl::Duration kSuccessorCheck = absl::Milliseconds(20);
constexpr int kAttempts = 5;
/// An answer vouches for its connection this long, which is less than a supervisor takes to start.
constexpr std::chrono::milliseconds kFreshAnswer{10};

absl::Duration Patience(int64_t timeout_ms) { return 2 * absl::Milliseconds(timeout_ms) + kGrace; }

absl::StatusOr<v1::JoinRequest> MakeJoinRequest(const Settings& settings,
                                                const std::string& device) {
  const expertd_join_options& options = settings.options;
  v1::JoinRequest request;
  request.set_group(options.group);
  // Protobuf is the judge of UTF-8, and the daemon could only say that the request is unreadable.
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
  if (options.backend == EXPERTD_BACKEND_CUDA) request.set_device(device);
  request.set_placement(static_cast<v1::Placement>(options.placement));
  request.set_entry(ToWireEnum<v1::Entry>(options.entry));
  request.set_sms(options.sms);
  request.set_slot_bytes(options.slot_bytes);
  request.set_heap_bytes(options.heap_bytes);
  request.set_staging_bytes(options.staging_bytes);
  request.set_policy(ToWireEnum<v1::Policy>(options.policy));
  request.set_pipe_bytes(options.pipe_bytes);
  request.set_pipe_depth(options.pipe_depth);
  request.set_high_throughput_only(options.high_throughput_only != 0);
  request.set_timeout_ms(options.timeout_ms);
  request.set_park_after_us(options.park_after_us);
  request.set_first_sequence(options.first_sequence);
  request.set_fail_together(true);
  request.set_protocol_version(kProtocolVersion);
  return request;
}

class GrpcSession final : public Session {
 public:
  explicit GrpcSession(const std::string& socket) : socket_(socket), channel_(socket) {}

  absl::Status Open(const v1::JoinRequest& request) {
    if (const absl::Status greeted = Reconnect(kGreetingPatience); !greeted.ok()) {
      return absl::UnavailableError(greeted.message());
    }
    // Without a timeout of the caller's, the daemon's own is not known yet.
    const absl::Duration patience =
        request.timeout_ms() == 0 ? absl::InfiniteDuration() : Patience(request.timeout_ms());
    EXPERTD_ASSIGN_OR_RETURN(const auto response, Exchange(&Stub::Join, request, patience));
    secret_ = response.session();
    fd_token_ = response.fd_token();
    patience_ = Patience(response.timeout_ms());
    terms_ = {.layout = FromProto(response.layout()),
              .placement = static_cast<expertd_placement>(response.placement()),
              .placement_reason = response.placement_reason(),
              .sms = response.sms(),
              .first_local_rank = response.first_local_rank(),
              .local_ranks = response.local_ranks(),
              .transport = response.transport(),
              .transport_reason = response.transport_reason()};
    NoteRanks(response);
    return absl::OkStatus();
  }

  const Terms& terms() const override { return terms_; }

  void WatchEngine(std::function<bool()> lives) override { engine_lives_ = std::move(lives); }

  absl::StatusOr<GroupFds> FetchFds() override { return FetchGroupFds(socket_, fd_token_); }

  absl::Status Leave() override {
    v1::LeaveRequest request;
    request.set_session(secret_);
    EXPERTD_RETURN_IF_ERROR(Reconnect(kLeavePatience));
    return Exchange(&Stub::Leave, request, kLeavePatience).status();
  }

  absl::Status Reset(int64_t wait_ms) override {
    v1::ResetRequest request;
    request.set_session(secret_);
    request.set_wait_ms(wait_ms);
    // The group's timeout may have been raised since the join, so the daemon alone limits this
    // call.
    for (int attempt = 1;; ++attempt) {
      const auto response = Exchange(&Stub::Reset, request, absl::InfiniteDuration());
      if (response.ok()) NoteRanks(*response);
      if (attempt == kAttempts || !absl::IsUnavailable(response.status()) || !AwaitSuccessor()) {
        return response.status();
      }
    }
  }

  absl::Status Mask(int rank) override {
    v1::MaskRankRequest request;
    request.set_rank(rank);
    return Call(&Stub::MaskRank, request).status();
  }

  std::string DescribeRank(int rank) const override {
    const absl::MutexLock lock(&mutex_);
    return InRange(rank, std::ssize(ranks_)) ? ranks_[rank] : "";
  }

  absl::StatusOr<uint64_t> Allocate(uint64_t bytes) override {
    v1::AllocateRequest request;
    request.set_bytes(bytes);
    EXPERTD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::Allocate, request));
    return response.buffer().offset();
  }

  absl::Status Free(uint64_t offset) override {
    v1::FreeRequest request;
    request.mutable_buffer()->set_region(kHeapRegion);
    request.mutable_buffer()->set_offset(offset);
    return Call(&Stub::Free, request).status();
  }

  absl::StatusOr<uint32_t> RegisterIpc(const IpcHandle& handle, uint64_t bytes) override {
    v1::RegisterRequest request;
    request.mutable_ipc()->set_handle(handle.handle.data(), handle.handle.size());
    request.mutable_ipc()->set_offset(handle.offset);
    return Register(request, bytes);
  }

  absl::StatusOr<uint32_t> RegisterFd(int fd, uint64_t bytes) override {
    v1::CreateFdTokenRequest token_request;
    EXPERTD_ASSIGN_OR_RETURN(const auto token, Call(&Stub::CreateFdToken, token_request));
    EXPERTD_RETURN_IF_ERROR(DepositFd(socket_, token.fd_token(), fd));
    v1::RegisterRequest request;
    request.set_fd_token(token.fd_token());
    return Register(request, bytes);
  }

  absl::Status Unregister(uint32_t region) override {
    v1::UnregisterRequest request;
    request.set_region(region);
    return Call(&Stub::Unregister, request).status();
  }

  absl::Status Launch(const Command& command, int sms) override {
    v1::LaunchRequest request;
    *request.mutable_command() = ToProto(command);
    request.set_sms(sms);
    request.set_wait(true);
    request.set_keep_failure(true);
    return Call(&Stub::Launch, request).status();
  }

 private:
  template <class Request, class Response>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

  template <class Request, class Response>
  absl::StatusOr<Response> Exchange(Method<Request, Response> method, const Request& request,
                                    absl::Duration patience) {
    grpc::ClientContext context;
    const absl::Time deadline = SteadyNow() + patience;
    const CallWatch::Limit limit(watch_, context, patience);
    Response response;
    const auto channel = channel_.Get();
    absl::Status status =
        channel.ok() ? FromGrpc(limit.Amend((Stub(*channel).*method)(&context, request, &response)))
                     : channel.status();
    if (status.ok()) {
      answered_ = Clock::now();
      return response;
    }
    if (absl::IsDeadlineExceeded(status) && SteadyNow() >= deadline) {
      return absl::DeadlineExceededError(absl::StrFormat("the daemon at %s did not answer in %s",
                                                         socket_, absl::FormatDuration(patience)));
    }
    if (!absl::IsUnavailable(status)) return status;
    return absl::UnavailableError(
        absl::StrFormat("the daemon at %s cannot serve this rank: %s", socket_, status.message()));
  }

  /// Makes a call in the membership's name.
  template <class Request, class Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, Request& request) {
    request.set_session(secret_);
    EXPERTD_RETURN_IF_ERROR(Reconnect(patience_));
    return Exchange(method, request, patience_);
  }

  /// The connection to a supervisor that is dying still looks open, and most calls must not be made
  /// twice. So after a pause, one that changes nothing goes first.
  absl::Status Reconnect(absl::Duration patience) {
    AwaitSuccessor();
    if (Clock::now() - answered_.load() < kFreshAnswer) return absl::OkStatus();
    for (int attempt = 1;; ++attempt) {
      absl::Status status = Exchange(&Stub::GetSizes, v1::GetSizesRequest(), patience).status();
      if (absl::IsDeadlineExceeded(status)) return status;
      // A refusal is an answer too.
      if (!absl::IsUnavailable(status)) return absl::OkStatus();
      if (attempt == kAttempts) return status;
      AwaitSuccessor();
    }
  }

  /// If the connection has been lost and the engine has not, waits for a new supervisor. Returns
  /// whether one has come, or another whom the next call will refuse.
  bool AwaitSuccessor() {
    if (channel_.connected()) return false;
    while (absl::IsUnavailable(channel_.Get().status())) {
      if (!engine_lives_ || !engine_lives_()) return false;
      absl::SleepFor(kSuccessorCheck);
    }
    return true;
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
    EXPERTD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::Register, request));
    return response.region();
  }

  const std::string socket_;
  DaemonChannel channel_;
  CallWatch watch_;
  std::function<bool()> engine_lives_;
  std::string secret_;
  std::string fd_token_;
  absl::Duration patience_;
  Terms terms_{};
  std::atomic<Clock::time_point> answered_{};
  mutable absl::Mutex mutex_;
  std::vector<std::string> ranks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Session>> Session::Join(const Settings& settings,
                                                       const std::string& device) {
  EXPERTD_ASSIGN_OR_RETURN(const auto request, MakeJoinRequest(settings, device));
  EXPERTD_RETURN_IF_ERROR(AwaitDaemon(settings.socket, settings.daemon_wait));
  auto session = std::make_unique<GrpcSession>(settings.socket);
  EXPERTD_RETURN_IF_ERROR(session->Open(request));
  return session;
}

}  // namespace expertd::client
