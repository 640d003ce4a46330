#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "base/clock.h"
#include "client/interruption.h"
#include "expertd/v1/worker.grpc.pb.h"
#include "proto/channel.h"
#include "proto/fd_socket.h"

namespace expertd::client {

/// Makes a worker's RPCs, and decides how long each may wait. A join or a reset may rightly wait
/// long for other ranks, so a deadline cannot tell that from a stopped daemon. While a call waits,
/// this class therefore probes the daemon with a read-only RPC, and gives up once the daemon has
/// been silent for the timeout. Any thread may call any method but the setters.
class DaemonCaller {
 public:
  using Stub = v1::WorkerService::Stub;
  template <class Request, class Response>
  using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*)(
      grpc::ClientContext*, const Request&, grpc::CompletionQueue*);

  enum class Kind {
    /// The call ends at an interruption, or when the daemon is silent.
    kUsual,
    /// Leaving itself raises the interruption, so only the program's own ends this call, after a
    /// short delay.
    kLeave,
    /// The engine may write to the caller's buffers until it answers, so only `limit` ends this.
    kLaunch,
  };

  struct Wait {
    Kind kind = Kind::kUsual;
    /// Bounds the call even if the daemon keeps answering probes.
    absl::Duration limit = absl::InfiniteDuration();
    absl::Time start = SteadyNow();
  };

  DaemonCaller(std::string socket, const Interruption& interruption)
      : socket_(std::move(socket)), channel_(socket_), interruption_(interruption) {}

  const std::string& socket() const { return socket_; }
  void set_timeout(absl::Duration timeout);
  /// While `lives` holds, calls wait for a supervisor that is being replaced.
  void set_engine_lives(std::function<bool()> lives) { engine_lives_ = std::move(lives); }

  /// Makes a call that must not be repeated. The connection to a dying supervisor still looks open,
  /// so Greet() first tests a connection that has been idle.
  template <class Request, class Response>
  absl::StatusOr<Response> CallOnce(Method<Request, Response> method, const Request& request,
                                    const Wait& wait) {
    EXPERTD_RETURN_IF_ERROR(Greet(wait));
    EXPERTD_ASSIGN_OR_RETURN(const Channel channel, Connect(wait));
    return Exchange(channel, method, request, wait);
  }

  /// Makes a call, and repeats it to the new supervisor if the old one ends meanwhile.
  template <class Request, class Response>
  absl::StatusOr<Response> CallThroughRestarts(Method<Request, Response> method,
                                               const Request& request, const Wait& wait) {
    for (int attempt = 1;; ++attempt) {
      EXPERTD_ASSIGN_OR_RETURN(const Channel channel, Connect(wait));
      absl::StatusOr<Response> response = Exchange(channel, method, request, wait);
      if (!absl::IsUnavailable(response.status()) || attempt == kAttempts) return response;
      // On a connection that is still open, the error is the daemon's own.
      if (channel_.Get().value_or(nullptr) == channel) return response;
    }
  }

  /// Succeeds if the daemon has answered a moment ago, or does now.
  absl::Status Greet(const Wait& wait);
  /// Bounds an exchange on the fd socket that starts now, by the timeout and by an interruption.
  FdPatience PatienceFromNow() const;
  /// Ends the connection, which the daemon takes as the worker's end even if it is stopped now.
  void HangUp() { channel_.HangUp(); }

 private:
  using Channel = std::shared_ptr<grpc::Channel>;

  static constexpr int kAttempts = 5;

  template <class Request, class Response>
  absl::StatusOr<Response> Exchange(const Channel& channel, Method<Request, Response> method,
                                    const Request& request, const Wait& wait) {
    Stub stub(channel);
    grpc::CompletionQueue queue;
    grpc::ClientContext context;
    Response response;
    grpc::Status status;
    const auto call = (stub.*method)(&context, request, &queue);
    call->Finish(&response, &status, &context);
    const absl::Status given_up = Await(stub, queue, context, wait);
    if (!status.ok()) return given_up.ok() ? Explain(FromGrpc(status)) : given_up;
    answered_ = absl::ToUnixNanos(SteadyNow());
    return response;
  }

  /// Returns once the call whose tag is `context` has ended, and says why if it was given up.
  absl::Status Await(Stub& stub, grpc::CompletionQueue& queue, grpc::ClientContext& context,
                     const Wait& wait) const;
  /// If the connection has been lost and the engine has not, waits for a new supervisor.
  absl::StatusOr<Channel> Connect(const Wait& wait);
  absl::Status CheckWanted(const Wait& wait) const;
  absl::Status NoAnswer(absl::Duration limit) const;
  absl::Status Explain(const absl::Status& status) const;

  const std::string socket_;
  DaemonChannel channel_;
  const Interruption& interruption_;
  absl::Duration timeout_ = absl::InfiniteDuration();
  std::function<bool()> engine_lives_;
  /// When the daemon last answered, in nanoseconds of SteadyNow().
  std::atomic<int64_t> answered_ = 0;
};

}  // namespace expertd::client
